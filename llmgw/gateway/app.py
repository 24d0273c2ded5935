"""The gateway's routes."""

import struct
from binascii import hexlify
from random import getrandbits
from time import time_ns
from urllib.parse import unquote

import msgspec

from llmgw.gateway import catalog
from llmgw.gateway.admission import Admission
from llmgw.gateway.apis import APIS, COUNTERS, MODELS, is_about_models, refuse, speaks_anthropic
from llmgw.gateway.auth import await_key
from llmgw.gateway.cors import Cors
from llmgw.gateway.counting import Counting
from llmgw.gateway.health import health
from llmgw.gateway.job import BaseJob
from llmgw.gateway.limits import Limits
from llmgw.gateway.probes import Prober
from llmgw.gateway.receiving import Context
from llmgw.gateway.request import Request
from llmgw.gateway.request_log import RequestLog
from llmgw.gateway.table import Table
from llmgw.gateway.uploads import Uploads
from llmgw.relay.errors import JSON, ApiError
from llmgw.relay.exchange import Exchange

_ID = struct.Struct(">QI")


class _Listing(BaseJob):
    """Answers with the list of models, or with one of them."""

    def __init__(self, exchange: Exchange, log: RequestLog) -> None:
        super().__init__(exchange)
        self._log = log

    def answer(self, body: bytes) -> None:
        self._log.add_unadmitted(self._exchange, "ok")
        self._exchange.reply(200, JSON, body)

    def on_left(self) -> None:
        self._log.add_unadmitted(self._exchange, "aborted")
        super().on_left()

    def fail(self, error: ApiError) -> None:
        self._log.add_unadmitted(self._exchange, "rejected", error)
        super().fail(error)


class App:
    """Routes each request by its path. Inference goes to a `Request`, and the rest is answered here."""

    def __init__(self, table: Table, admission: Admission, limits: Limits) -> None:
        self._table = table
        self._log = admission.log
        self._context = Context(table, admission, Prober(table), Uploads(), limits)
        self._cors = Cors(limits.cors_origins)

    def on_head(self, exchange: Exchange) -> None:
        path, _, query = exchange.target.partition(b"?")
        method, api = exchange.method, APIS.get(path)
        self._add_headers(exchange, path)
        if api is not None and method == b"POST":
            Request(exchange, self._context, api).start()
        elif path in COUNTERS and method == b"POST":
            Counting(exchange, self._context, COUNTERS[path]).start()
        elif method == b"OPTIONS" and b"access-control-request-method" in exchange.headers:
            self._cors.preflight(exchange)
        elif api is not None or path in COUNTERS:
            raise _wrong_method(b"POST")
        elif path != b"/health" and not is_about_models(path):
            known = b", ".join(sorted([MODELS, *APIS, *COUNTERS])).decode()
            shown = path[:200].decode(errors="replace")
            raise ApiError(404, "unknown_url", f"there is no {shown!r}; the routes are {known}")
        elif method not in (b"GET", b"HEAD"):
            raise _wrong_method(b"GET, HEAD")
        elif path == b"/health":
            exchange.reply(200, JSON, health(self._table))
        else:
            listing = self._models(exchange, unquote(path[len(MODELS) + 1 :]), query)
            job = _Listing(exchange, self._log)
            job.after(listing, job.answer)

    def refuse(self, exchange: Exchange, error: ApiError) -> None:
        """Answers an exchange that has no job, such as one whose head is over the limit."""
        path = exchange.path
        if not exchange.extra_fields:
            self._add_headers(exchange, path)
        api = APIS.get(path)
        if api is not None and exchange.method == b"POST":
            Request(exchange, self._context, api).fail(error)
        else:
            self._log.add_unadmitted(exchange, "rejected", error)
            refuse(exchange, error)

    def _add_headers(self, exchange: Exchange, path: bytes) -> None:
        """Those that go with any answer. Anthropic's clients know the request's id by another name."""
        # The request log is ordered by the time in it, and so needs no other index to find an id.
        id = exchange.id = hexlify(_ID.pack(time_ns(), getrandbits(32)))
        exchange.extra_fields = b"x-request-id: req_%b\r\n" % id
        if path.startswith(b"/v1/messages"):
            exchange.extra_fields += b"request-id: req_%b\r\n" % id
        if self._cors.origins:
            self._cors.add_headers(exchange)

    def close(self) -> None:
        self._context.prober.close()

    async def _models(self, exchange: Exchange, name: str, query: bytes) -> bytes:
        table = self._table
        key, anthropic = await await_key(table, exchange), speaks_anthropic(exchange)
        if not name:
            models = catalog.allowed(table, key)
            return msgspec.json.encode(catalog.listing(models, anthropic, query.decode(errors="replace")))
        model = await catalog.find_model(table, key, name)
        if not table.allows(key, model):
            raise catalog.not_allowed(name)
        return msgspec.json.encode(catalog.describe(name, model, anthropic))


def _wrong_method(allowed: bytes) -> ApiError:
    message = f"this route takes {allowed.decode()}"
    return ApiError(405, "method_not_allowed", message, headers=[(b"allow", allowed)])
