"""The gateway's routes, and what a request must pass before it gets a backend."""

import asyncio
import time
from datetime import UTC, datetime
from functools import partial
from urllib.parse import unquote
from weakref import WeakValueDictionary

import msgspec

from llmgw.gateway import catalog
from llmgw.gateway.adapters import check_adapter
from llmgw.gateway.admission import Admission
from llmgw.gateway.apis import APIS, Api, speaks_anthropic
from llmgw.gateway.body import SLICE, Body, parse_body
from llmgw.gateway.cors import Cors
from llmgw.gateway.dispatch import Dispatch, Fleet
from llmgw.gateway.estimate import held_tokens
from llmgw.gateway.health import health, no_table
from llmgw.gateway.limits import Limits
from llmgw.gateway.probes import Prober
from llmgw.gateway.table import Key, Model, Table
from llmgw.gateway.work import Work
from llmgw.proto.traffic import NO_MODEL
from llmgw.relay.errors import JSON, ApiError
from llmgw.relay.exchange import Exchange
from llmgw.relay.share import Share
from llmgw.security.tokens import digest

MODELS = b"/v1/models"


class _KeyShare(Share):
    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self.one_large_body = asyncio.Lock()
        """Taken before the app's, so that keys take turns."""


class App:
    def __init__(self, table: Table, admission: Admission, limits: Limits) -> None:
        self.table = table
        self.admission = admission
        self.fleet = Fleet(table, Prober(table), limits)
        self.cors = Cors(limits.cors_origins)
        self.one_large_body = asyncio.Lock()
        """Checking a body takes a few times its size."""
        self._shares: WeakValueDictionary[str, _KeyShare] = WeakValueDictionary()

    def share_of(self, key: Key) -> _KeyShare:
        """It lives for as long as a connection refers to it."""
        return self._shares.get(key.sha256) or self._shares.setdefault(key.sha256, _KeyShare(key.sha256))

    def on_head(self, exchange: Exchange) -> None:
        path, _, query = exchange.target.partition(b"?")
        method, api = exchange.method, APIS.get(path)
        if self.cors.origins:
            self.cors.mark(exchange)
        if api is not None and method == b"POST":
            arrival = _Arrival(exchange, self, api)
            if key := self.key_of(exchange):
                arrival.accept(key if key.expires_at is None else _in_force(key))
            else:
                arrival.after(self.await_key(exchange), arrival.accept)
        elif method == b"OPTIONS" and b"access-control-request-method" in exchange.headers:
            self.cors.preflight(exchange)
        elif api is not None:
            raise _wrong_method(b"POST")
        elif path != b"/health" and path != MODELS and not path.startswith(MODELS + b"/"):
            known = b", ".join(sorted([MODELS, *APIS])).decode()
            shown = path[:200].decode(errors="replace")
            raise ApiError(404, "unknown_url", f"there is no {shown!r}; the routes are {known}")
        elif method not in (b"GET", b"HEAD"):
            raise _wrong_method(b"GET, HEAD")
        elif path != b"/health":
            name = unquote(path[len(MODELS) + 1 :])
            Work(exchange).after(
                self._models(exchange, name, query), lambda body: exchange.reply(200, JSON, body)
            )
        else:
            exchange.reply(200, JSON, health(self.table))

    async def _models(self, exchange: Exchange, name: str, query: bytes) -> bytes:
        key, anthropic = await self.await_key(exchange), speaks_anthropic(exchange)
        if not name:
            models = catalog.allowed(self.table, key)
            return msgspec.json.encode(catalog.listing(models, anthropic, query.decode(errors="replace")))
        model = await catalog.find_model(self.table, key, name)
        if not self.table.allows(key, model):
            raise catalog.not_allowed(name)
        return msgspec.json.encode(catalog.describe(name, model, anthropic))

    def key_of(self, exchange: Exchange) -> Key | None:
        caller, headers = exchange.caller, exchange.headers
        sent, memo = (headers.get(b"authorization"), headers.get(b"x-api-key")), caller.memo
        # A connection nearly always carries one key. Only the hashing is spared: the table is asked each time.
        if memo and memo[0] == sent and (key := self.table.keys.get(memo[1])):
            return key
        for offered in _offered(exchange):
            if offered and (key := self.table.keys.get(digest(offered))):
                caller.memo = sent, key.sha256
                return key
        return None

    async def await_key(self, exchange: Exchange) -> Key:
        """A key that was created a moment ago may still be on its way."""
        table = self.table
        if not table.loaded and not await table.soon(lambda: table.loaded):
            raise no_table(table)
        if not any(_offered(exchange)):
            raise _unauthorized("the request has no API key")
        key = await table.soon(lambda: self.key_of(exchange))
        if key is None and table.keys_withheld:
            raise _unauthorized("the API key is unknown, or waits for a restored backup to be confirmed")
        return _in_force(key)


class _Arrival(Work):
    """An inference request, until it is admitted."""

    __slots__ = ("_api", "_app", "_key", "_model")
    _key: Key

    def __init__(self, exchange: Exchange, app: App, api: Api) -> None:
        self._exchange, self._task, exchange.job = exchange, None, self
        self._app, self._api = app, api
        self._model: str | None = NO_MODEL
        """What a refusal is counted under. None if admission has counted it."""

    def accept(self, key: Key) -> None:
        encoding = self._exchange.headers.get(b"content-encoding")
        if encoding and encoding.lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "send the request body uncompressed")
        self._key, caller = key, self._exchange.caller
        if caller.share.owner != key.sha256:
            caller.charge_to(self._app.share_of(key))
        self._exchange.accept()

    def on_request(self, body: bytes) -> None:
        if len(body) <= SLICE:
            self._route(parse_body(body))
        else:
            self.after(self._parse_large(body), self._route)

    async def _parse_large(self, body: bytes) -> Body:
        async with self._app.share_of(self._key).one_large_body, self._app.one_large_body:
            parsed = await asyncio.to_thread(parse_body, body)
            if self._key.tpm is not None:
                await asyncio.to_thread(held_tokens, parsed)
            return parsed

    def _route(self, body: Body) -> None:
        if model := self._app.table.models.get(body.model):
            self._admit(body, model)
        else:
            self.after(catalog.find_model(self._app.table, self._key, body.model), partial(self._admit, body))

    def _admit(self, body: Body, model: Model) -> None:
        app = self._app
        self._model = model.name
        # Again: a slow body must not carry a request past its key's revocation.
        key = _in_force(app.table.keys.get(self._key.sha256))
        if key.models is not None and not app.table.allows(key, model):
            raise catalog.not_allowed(body.model)
        if model.adapter is not None:
            check_adapter(app.table, model, self._api)
        self._model = None
        ticket = app.admission.admit(key, model, body)
        Dispatch(self._exchange, app.fleet, self._api, body, model, ticket).start()

    def fail(self, error: ApiError) -> None:
        if self._model is not None:
            self._app.admission.refused(self._model, error.status)
        super().fail(error)


def _offered(exchange: Exchange) -> tuple[bytes, bytes]:
    """Either may hold the key: some clients fill the header that they do not use with a placeholder."""
    headers = exchange.headers
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    return bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip()


def _in_force(key: Key | None) -> Key:
    if key is None:
        raise _unauthorized("the API key is unknown or revoked")
    if key.expires_at is not None and time.time() >= key.expires_at:
        at = datetime.fromtimestamp(key.expires_at, UTC)
        raise _unauthorized(f"the API key expired at {at:%Y-%m-%d %H:%M} UTC")
    return key


def _unauthorized(problem: str) -> ApiError:
    message = f"{problem}; send `Authorization: Bearer KEY`, with a key from `llmgw ctl keys create NAME`"
    return ApiError(401, "invalid_api_key", message, headers=[(b"www-authenticate", b"Bearer")])


def _wrong_method(allowed: bytes) -> ApiError:
    message = f"this route takes {allowed.decode()}"
    return ApiError(405, "method_not_allowed", message, headers=[(b"allow", allowed)])
