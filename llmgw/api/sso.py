"""Sending a browser to the issuer, and taking it back.

A try at signing in is stored nowhere. Its state, nonce and PKCE verifier are derived from the browser's own
cookie, so any server can finish what another began, and no other browser can.
"""

import base64
import hmac
import logging
import secrets

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from llmgw.api import browser, cookies, origins
from llmgw.api.backend import TheBackend
from llmgw.control.access import sign_in
from llmgw.proto.sso import Attempt, described
from llmgw.util.errors import Forbidden, LlmgwError, NotFound

log = logging.getLogger(__name__)

LONGEST_NEXT = 500
"""It travels in the state, and issuers limit the length of that."""
_NO_ISSUER = "this cluster has no single sign-on"
_NOT_BEGUN_HERE = "this sign-in was not begun in this browser, or its cookies are blocked; try again"
_OTHER_SCOPES = (
    "; an admin must allow this client the scopes that it asks for, or name others as `sso.scopes`"
)

router = APIRouter(include_in_schema=False)


def _attempt(request: Request, visit: str, ticket: str) -> Attempt:
    def derived(purpose: str) -> str:
        return hmac.digest(visit.encode(), f"sso {purpose} {ticket}".encode(), "sha256").hex()

    scheme = "https" if origins.over_https(request) else "http"
    return Attempt(
        redirect_uri=f"{scheme}://{request.headers['host']}{sign_in.CALLBACK_PATH}",
        state=f"{ticket}.{derived('state')}",
        nonce=derived("nonce"),
        verifier=derived("verifier"),
    )


def _ticket(next: str) -> str:
    """Random, and with the page to return to."""
    page = browser.destination(next if len(next) <= LONGEST_NEXT else "")
    return f"{secrets.token_hex(16)}.{base64.urlsafe_b64encode(page.encode()).decode().rstrip('=')}"


def _next_in(ticket: str) -> str:
    try:
        return base64.urlsafe_b64decode(ticket.partition(".")[2] + "==").decode()
    except ValueError:
        return ""


def _failed(request: Request, error: LlmgwError, next: str) -> Response:
    log.info("a single sign-on has failed: %s", error)
    return browser.form(request, error.http_status, f"single sign-on has failed: {error}", next=next)


# Reached by a link, since the pages' policy lets no form lead to another site.
@router.get(sign_in.SSO_PATH)
async def go_to_issuer(request: Request, backend: TheBackend, next: str = "") -> Response:
    visit = cookies.visit(request)
    try:
        if backend.sso is None:
            raise NotFound(_NO_ISSUER)
        url = await backend.sso.issuer.authorization_url(_attempt(request, visit, _ticket(next)))
    except LlmgwError as error:
        return _failed(request, error, next)
    response = RedirectResponse(url, 303)
    cookies.give(request, response, "visit", visit, None)
    return response


@router.get(sign_in.CALLBACK_PATH)
async def return_from_issuer(
    request: Request, backend: TheBackend, state: str = "", code: str = ""
) -> Response:
    query, ticket, next = request.query_params, state.rpartition(".")[0], ""
    # With no cookie this is a new secret, which fits no state.
    attempt = _attempt(request, cookies.visit(request), ticket)
    try:
        if backend.sso is None:
            raise NotFound(_NO_ISSUER)
        if not hmac.compare_digest(state.encode(), attempt.state.encode()):
            raise Forbidden(_NOT_BEGUN_HERE)
        next, issuer = _next_in(ticket), backend.sso.issuer.settings.issuer
        if query.get("iss", issuer).rstrip("/") != issuer:
            raise Forbidden("the answer is from another issuer")
        if not code:
            said = described(query.get("error", "nothing"), query.get("error_description"))
            fix = _OTHER_SCOPES if query.get("error") == "invalid_scope" else ""
            raise Forbidden(f"the issuer answers {said}{fix}")
        session = await backend.sso.sign_in(
            attempt, code, origins.client_address(request, backend.cluster.config)
        )
    except LlmgwError as error:
        return _failed(request, error, next)
    return browser.enter(request, session, next)
