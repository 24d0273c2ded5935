"""What a runner answers: its status, its log, and inference relayed to the engine."""

import asyncio
import re
from collections.abc import Callable

from llmgw.proto.runner import (
    HEALTH_PATH,
    INFERENCE_PATHS,
    LOG_PATH,
    METRICS_PATH,
    REPLICA_HEADER,
    RERANK_PATH,
    RETRY_HEADER,
    STATUS_PATH,
    TOKENIZER_PATHS,
    RunnerSpec,
)
from llmgw.relay.client import Pool
from llmgw.relay.connection import Call
from llmgw.relay.errors import JSON, ApiError, Unreachable, UpstreamError
from llmgw.relay.exchange import Exchange
from llmgw.runner.dialect import usual_ranking, with_model
from llmgw.runner.log import EngineLog
from llmgw.runner.status import StatusFile
from llmgw.runner.watchdog import Traffic
from llmgw.security.identity import Role

Rewrite = Callable[[str, bytes], bytes]
"""Gives the body that the engine gets, from a request's path and body."""

_PASSED_ON = (b"content-type", b"retry-after")
_NO_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?0\b')
_LONGEST_RANKING = 256 * 2**20
_REPLICA = REPLICA_HEADER.encode()


def _try_elsewhere(why: str) -> ApiError:
    return ApiError(503, "replica_unavailable", why, headers=[(RETRY_HEADER.encode(), b"1")])


class Service:
    """Routes a runner's requests: inference and health checks to the engine, and its status and log from files."""

    def __init__(
        self,
        spec: RunnerSpec,
        status: StatusFile,
        output: EngineLog,
        engine: Pool,
        traffic: Traffic,
        tokenise: Rewrite | None = None,
    ) -> None:
        self.spec = spec
        self.tokenise = tokenise
        self.engine = engine
        self._replica = spec.replica.encode()
        self._status = status
        self._output = output
        self._traffic = traffic

    def handle(self, exchange: Exchange, role: Role) -> None:
        if exchange.headers.get(_REPLICA) != self._replica:
            raise _try_elsewhere(f"this port now belongs to replica {self._replica.decode()}")
        method = exchange.method
        path, _, query = exchange.target.decode("latin-1").partition("?")
        if method == b"POST" and path in INFERENCE_PATHS:
            exchange.job = _EngineRequest(self, exchange, path, self._traffic)
            exchange.accept()
        elif method == b"POST" and path in TOKENIZER_PATHS:
            # With counts of its own, as a health check has: a hung engine still tokenises.
            exchange.job = _EngineRequest(self, exchange, path, Traffic())
            exchange.accept()
        elif method == b"GET" and path == HEALTH_PATH:
            # With counts of its own: a healthy answer is no sign of work, and must not calm the watchdog.
            exchange.job = _EngineRequest(self, exchange, self.spec.health_path, Traffic())
            exchange.accept()
        elif method == b"GET" and path == METRICS_PATH:
            exchange.job = _EngineRequest(self, exchange, "/metrics", Traffic())
            exchange.accept()
        elif method == b"GET" and path == STATUS_PATH:
            exchange.reply(200, JSON, self._status.current.model_dump_json().encode())
        elif method == b"GET" and path == LOG_PATH:
            exchange.reply(200, JSON, self._log(role, query))
        else:
            raise ApiError(404, "unknown_url", "a runner relays only inference requests")

    def check_ready(self) -> None:
        if (state := self._status.current.state) != "ready":
            raise _try_elsewhere(f"the replica's state is {state}")
        if self.spec.rank:
            raise _try_elsewhere("only the replica's first node takes requests")

    def _log(self, role: Role, query: str) -> bytes:
        if role != Role.SERVER:
            raise ApiError(403, "forbidden", "only a server may read an engine's log")
        offset = re.fullmatch(r"offset=([0-9]{1,18})", query)
        if query and not offset:
            raise ApiError(400, "invalid_offset", "the only parameter is offset, a whole number of bytes")
        return self._output.read(int(offset[1]) if offset else None).model_dump_json().encode()


class _EngineRequest:
    """Relays one request to the engine and its answer back, and tells the watchdog whether the engine worked."""

    __slots__ = ("_call", "_exchange", "_flowing", "_held", "_path", "_service", "_tokenising", "_traffic")

    def __init__(self, service: Service, exchange: Exchange, path: str, traffic: Traffic) -> None:
        self._service, self._exchange, self._path, self._traffic = service, exchange, path, traffic
        self._call: Call | None = None
        self._tokenising: asyncio.Future[bytes] | None = None
        self._held = bytearray()
        self._flowing = False

    def on_request(self, body: bytes) -> None:
        service = self._service
        service.check_ready()
        if service.spec.alias:
            body = with_model(body, service.spec.alias)
        self._traffic.in_flight += 1
        if service.tokenise is None or not body:
            self._send(body)
        else:
            # In a thread, since a large batch takes seconds.
            loop = asyncio.get_running_loop()
            self._tokenising = loop.run_in_executor(None, service.tokenise, self._path, body)
            self._tokenising.add_done_callback(self._tokenised)

    def _tokenised(self, done: asyncio.Future[bytes]) -> None:
        if done is not self._tokenising:
            return
        if error := done.exception():
            self.fail(ApiError(500, "internal_error", f"cannot tokenise the input: {type(error).__name__}"))
        else:
            self._tokenising = None
            self._send(done.result())

    def _send(self, body: bytes) -> None:
        self._call = self._service.engine.send(self._exchange.method, self._path.encode(), body, self)

    def on_answer(self, call: Call, data: bytes, ended: bool) -> None:
        exchange = self._exchange
        if exchange.started:
            if data:
                # Not the first: a hung engine may still open each stream.
                if self._flowing:
                    self._traffic.tokens = True
                self._flowing = call.status == 200
            if ended:
                self._settle(call.status < 500)
                exchange.end(data)
            else:
                exchange.write(data)
        elif ended:
            self._reply(call, bytes(self._held) + data)
        elif self._path == RERANK_PATH:
            self._held += data
            if len(self._held) > _LONGEST_RANKING:
                self.fail(ApiError(502, "backend_failed", "the ranking is too large; send fewer documents"))
        elif data:
            self._flowing = call.status == 200
            exchange.start(call.status, _fields(call), data)

    def _reply(self, call: Call, whole: bytes) -> None:
        if self._path == RERANK_PATH and whole.startswith(b"["):
            whole = usual_ranking(whole)
        generates = not self._path.endswith(("embeddings", "rerank"))
        computed = call.status == 200 and not (generates and _NO_TOKENS.search(whole[-1000:]))
        if computed:
            self._traffic.tokens = True
        self._settle(computed or 400 <= call.status < 500)
        self._exchange.reply(call.status, _fields(call), whole)

    def on_failure(self, error: UpstreamError) -> None:
        if isinstance(error, Unreachable):
            self.fail(_try_elsewhere(f"the engine does not answer: {error}"))
        else:
            self.fail(ApiError(502, "backend_failed", f"the engine gave no whole answer: {error}"))

    def fail(self, error: ApiError) -> None:
        self._settle(False)
        if self._exchange.started:
            self._exchange.break_off()
        else:
            self._exchange.reply(error.status, error.fields, error.openai_body())

    def on_left(self) -> None:
        self._settle(False)

    def on_blocked(self, blocked: bool) -> None:
        if self._call is not None:
            self._call.pause(blocked)

    def on_tick(self, now: float) -> None:
        """Timeouts are the gateway's, which closes the connection."""

    def _settle(self, answered: bool) -> None:
        """`answered`: whether the engine did its part, which for a bad request is to refuse it."""
        if self._tokenising is not None:
            self._tokenising.cancel()
            self._tokenising = None
            self._traffic.in_flight -= 1
        call, self._call = self._call, None
        if call is not None:
            call.abort()
            self._traffic.in_flight -= 1
            if not answered:
                self._traffic.unanswered = True


def _fields(call: Call) -> bytes:
    return b"".join(
        [b"%b: %b\r\n" % (name, call.headers[name]) for name in _PASSED_ON if name in call.headers]
    )
