"""What every request to the admin listener passes: its Host, its caller, its CSRF token and its size."""

import hmac
from urllib.parse import urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmgw.api import cookies, origins
from llmgw.api.errors import TooLarge, Unauthenticated, from_browser, refusal
from llmgw.api.roles import MONITORING, is_open
from llmgw.control.access import admin_token, sign_in
from llmgw.control.access.personal_tokens import PREFIX
from llmgw.control.cluster import Cluster
from llmgw.proto.accounts import TOKEN_HOLDER, Caller
from llmgw.util.errors import Forbidden, LlmgwError

MAX_BODY = 4 * 2**20
MAX_OPEN_BODY = 16 * 2**10
SAFE_METHODS = ("GET", "HEAD")


_NO_TOKEN = (
    "the token is missing or wrong; send `Authorization: Bearer` with a personal token, or with the content "
    "of admin.token in the server's state directory"
)
_BAD_PERSONAL_TOKEN = (
    "this personal token has expired, was revoked, or is another cluster's; make a new one in the dashboard, "
    "or ask an admin for one"
)
_UNKNOWN_HOST = (
    "the Host header is not one of this server's names; use its IP address, or add the name to `admin_hosts` "
    "in server.yaml and restart the server"
)
ANOTHER_SITE = (
    "this request came from another site; behind a proxy, have it pass the Host header on unchanged"
)
STALE_FORM = "this form is too old, or is not from this site; reload the page and try again"

_HEADERS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    # Under `no-referrer`, browsers would send a form with `Origin: null`.
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
# For whatever brings no policy of its own, as the dashboard's pages do.
_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# Temporal's UI starts from an inline script, and brings its own policy for scripts.
_TEMPORAL_POLICY = "frame-ancestors 'none'"
TEMPORAL_FRAME = "/temporal/render"
"""The UI shows a workflow's details in a frame of this page. It brings a policy that sandboxes it."""


def _is_temporals(request: Request) -> bool:
    return f"{request.scope['path']}/".startswith("/temporal/")


class Access:
    """Finds out who is calling, and turns away strangers, before any route is reached."""

    def __init__(self, app: ASGIApp, cluster: Cluster) -> None:
        self._app = app
        self._store = cluster.store
        self._names = origins.own_names(cluster.config)
        self._config = cluster.config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        body = _Body(receive, MAX_OPEN_BODY if is_open(scope["path"]) else MAX_BODY)
        try:
            answer = await self._admit(request, body)
            if answer is None and request.method not in SAFE_METHODS and not is_open(scope["path"]):
                # Or a caller could hold a body back, and finish it after their token was revoked.
                await body.peek()
                answer = await self._admit(request, body)
        except LlmgwError as error:
            answer = refusal(request, error)
        except ClientDisconnect:
            return
        await (answer or self._app)(scope, body.receive, _with_headers(request, send))

    async def _admit(self, request: Request, body: "_Body") -> Response | None:
        """An answer, or None to let the request through."""
        path = request.scope["path"]
        # Monitors call a server by any of its names, and these two are open anyway.
        if path not in MONITORING and not origins.known_host(request, self._names):
            return JSONResponse({"error": _UNKNOWN_HOST}, 400)
        request.state.csrf = ""
        if not is_open(path):
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer":
                request.state.caller = await self._bearer(token.strip())
            elif not from_browser(request):
                raise Unauthenticated(_NO_TOKEN)
            elif not await self._signed_in(request, body):
                return _to_sign_in(request)
        body.check_declared(request)
        return None

    async def _bearer(self, token: str) -> Caller:
        if token.startswith(PREFIX):
            if caller := await sign_in.token_holder(self._store, token):
                return caller
            raise Unauthenticated(_BAD_PERSONAL_TOKEN)
        right = await self._store.read(admin_token.current, self._config)
        if not hmac.compare_digest(token.encode(), right.encode()):
            raise Unauthenticated(_NO_TOKEN)
        return Caller(TOKEN_HOLDER, "admin")

    async def _signed_in(self, request: Request, body: "_Body") -> bool:
        secret = cookies.read(request, "session")
        caller = await sign_in.session_holder(self._store, secret, active=not origins.is_refresh(request))
        if caller is None:
            return False
        request.state.caller, request.state.csrf = caller, cookies.csrf_token(secret)
        if request.method in SAFE_METHODS:
            return True
        same = origins.same_origin(request)
        # Temporal's UI cannot send llmgw's token, so it has to name its origin. It checks a token of its own.
        if same is False or (same is None and _is_temporals(request)):
            raise Forbidden(ANOTHER_SITE)
        if not _is_temporals(request):
            given = request.headers.get("x-csrf-token")
            if given is None:
                given = cookies.form_fields(await body.peek()).get("csrf", "")
            if not cookies.csrf_matches(secret, given):
                raise Forbidden(STALE_FORM)
        return True


def _to_sign_in(request: Request) -> Response:
    if request.method not in SAFE_METHODS or origins.is_refresh(request):
        raise Unauthenticated("you are not signed in, or your session has ended; sign in and try again")
    wanted = origins.path_and_query(request)
    return RedirectResponse(f"{sign_in.PATH}?{urlencode({'next': wanted})}", 303)


def _with_headers(request: Request, send: Send) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            if request.scope["path"] == TEMPORAL_FRAME:
                headers["x-frame-options"] = "SAMEORIGIN"
                headers.append("content-security-policy", "frame-ancestors 'self'")
            elif _is_temporals(request):
                headers.append("content-security-policy", _TEMPORAL_POLICY)
            for name, value in _HEADERS.items():
                headers.setdefault(name, value)
            headers.setdefault("content-security-policy", _POLICY)
        await send(message)

    return sending


class _Body:
    """A request's body, up to a limit. What was looked at here is still there for the route."""

    def __init__(self, receive: Receive, limit: int) -> None:
        self._receive = receive
        self._limit = limit
        self._received = 0
        self._peeked: bytes | None = None

    def _check(self, size: int) -> None:
        if size > self._limit:
            most = f"{self._limit >> 20} MiB; split it" if self._limit >> 20 else f"{self._limit >> 10} KiB"
            raise TooLarge(f"the request is larger than {most}")

    def check_declared(self, request: Request) -> None:
        length = request.headers.get("content-length", "")
        if length.isdecimal():
            self._check(int(length))

    async def receive(self) -> Message:
        if self._peeked is not None:
            whole, self._peeked = self._peeked, None
            return {"type": "http.request", "body": whole, "more_body": False}
        message = await self._receive()
        self._received += len(message.get("body", b""))
        self._check(self._received)
        return message

    async def peek(self) -> bytes:
        self._peeked = await Request({"type": "http"}, self.receive).body()
        return self._peeked
