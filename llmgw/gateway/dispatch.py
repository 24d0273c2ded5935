"""Takes a request from backend to backend until one has answered it."""

from collections.abc import Container
from dataclasses import dataclass

from llmgw.gateway import media
from llmgw.gateway.adapters import Unsuited
from llmgw.gateway.admission import Ticket
from llmgw.gateway.answer import BACKENDS_OWN, backend_error
from llmgw.gateway.apis import Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.chunks import ChunkStream
from llmgw.gateway.continuation import Continuation, engine_of
from llmgw.gateway.delivery import Delivery
from llmgw.gateway.dialects import Dialect
from llmgw.gateway.limits import Limits
from llmgw.gateway.probes import Prober
from llmgw.gateway.table import Model, Table
from llmgw.proto.runner import RETRY_HEADER
from llmgw.relay.connection import Call
from llmgw.relay.errors import ApiError, Unreachable, UpstreamError
from llmgw.relay.exchange import Exchange

MAX_BROKEN = 2
"""In a row, with no token. One may be bad luck. After two, the request may be what breaks them."""
MAX_CUTS = 3
MAX_TRIES = 32
"""Counts the backends that never took the request too."""
RETRY_AFTER = (b"retry-after", b"2")
_RETRY = RETRY_HEADER.encode()


@dataclass(frozen=True, slots=True)
class Fleet:
    table: Table
    prober: Prober
    limits: Limits


@dataclass(frozen=True, slots=True)
class _OtherVersions:
    """The backends that may not continue an answer which `first` began, and those that are avoided anyway."""

    first: Backend
    peers: list[Backend]
    """The model's backends at that time."""
    avoided: Container[Backend]

    def __contains__(self, backend: object) -> bool:
        if not isinstance(backend, Backend) or backend in self.avoided:
            return True
        if self.first.is_replica:
            return not backend.is_replica or backend.version != self.first.version
        # Endpoints have no versions. Those that were listed together serve the same.
        return not any((peer.url, peer.model) == (backend.url, backend.model) for peer in self.peers)


class Dispatch(Delivery):
    __slots__ = (
        "_adapter",
        "_avoid",
        "_broken",
        "_counted",
        "_cuts",
        "_doubted",
        "_failure",
        "_first",
        "_fleet",
        "_model",
        "_peers",
    )

    def __init__(
        self, exchange: Exchange, fleet: Fleet, api: Api, body: Body, model: Model, ticket: Ticket
    ) -> None:
        Delivery.__init__(self, exchange, fleet.limits, api, body, ticket)
        self._fleet, self._model, self._adapter = fleet, model.name, model.adapter
        self._avoid: tuple[Backend, ...] = ()
        self._broken = self._cuts = 0
        self._counted = body.stream and api.stream is ChunkStream
        self._failure: ApiError | None = None
        self._doubted: Backend | None = None
        """It failed in a way that may be the request's fault, until another backend shows that it is not."""
        self._first: Backend | None = None
        """The one that gave the first tokens, once the stream has been cut."""
        self._peers = model.backends

    def _avoided(self) -> Container[Backend]:
        avoided: Container[Backend] = self._avoid
        if self._adapter is not None:
            avoided = Unsuited(self._adapter, self._api, self._fleet.table, self._avoid)
        return avoided if self._first is None else _OtherVersions(self._first, self._peers, avoided)

    def start(self) -> None:
        if backend := self._ticket.take(self._avoided()):
            self._ask(backend)
        else:
            self.after(self._wait(), self._ask)

    async def _wait(self) -> Backend:
        try:
            return await self._ticket.wait(self._avoided())
        except ApiError as error:
            if error.status == 503 and self._adapter is not None and not (self._failure or self._usable()):
                message = f"no replica of {self._model!r} has loaded the adapter {self._adapter!r} yet"
                raise ApiError(503, "model_unavailable", message, headers=[RETRY_AFTER]) from None
            raise (self._failure or error) if error.status >= 500 else error from None

    def _ask(self, backend: Backend, body: Body | None = None, dialect: Dialect | None = None) -> None:
        body, model = body or self._body, backend.model or self._model
        dialect = dialect or self._fleet.table.dialect(backend.engine)
        if not backend.is_replica and self._first is None and backend not in self._peers:
            # The table has changed while the request waited.
            current = self._fleet.table.models.get(self._model)
            self._peers = current.backends if current and backend in current.backends else [backend]
        if dialect.fetches_media and (refusal := media.refusal(body.content)):
            self.fail(refusal)
            return
        if backend.adapters:
            model, fields = dialect.choose_adapter(model, self._adapter, backend.adapters)
            body = body.with_fields(fields)
        if self._counted:
            self._send(backend, body.counted(model, dialect), dialect.usage_per_chunk)
        else:
            self._send(backend, body.for_model(model), False)

    def _on_first_token(self) -> None:
        self._flowing, self._broken = True, 0
        self._ticket.first_token()
        self._backend.served()
        if doubted := self._doubted:
            self._doubted = None
            why = "it failed a request that another backend answered"
            self._fleet.prober.suspect(doubted, why, self._model, self._api)

    def on_failure(self, error: UpstreamError) -> None:
        if isinstance(error, Unreachable):
            self._fleet.prober.suspect(self._backend, str(error), self._model, None)
            self._go_on(self._failure or self._unavailable(error), remember=False)
            return
        self._hang_up()
        # Some servers send no [DONE], and one that has given the whole answer is not to be blamed.
        if self._finish():
            return
        self._leave_out(str(error))
        self._go_on(self._failed(502, "backend_failed", str(error)))

    def _on_silence(self, why: str) -> None:
        self._leave_out(why)
        self._go_on(self._failed(504, "backend_timeout", why), wait=False)

    def _on_error_event(self, error: ApiError) -> None:
        if error.status < 500:
            error.headers.append(self._backend.header)
            self.fail(error)
        else:
            self._doubt("it answered with an error, or with something that is no answer")
            self._go_on(self._failed(502, "backend_failed", str(error)), wait=False)

    def _on_refusal(self, call: Call, body: bytes) -> None:
        backend, status = self._backend, call.status
        if status == 503 and _RETRY in call.headers:
            self.on_failure(Unreachable("it is starting or stopping"))
            return
        ours = self._counted and not backend.is_replica and not self._stream and b"stream_options" in body
        if status in (400, 422) and ours:
            # An endpoint that knows no such field. Its chunks are counted instead.
            self._hang_up()
            self._counted = False
            self._ask(backend)
            return
        error = backend_error(backend, call, body)
        if status == 500 or status in BACKENDS_OWN:
            self._doubt(f"it answered {status}")
            self._go_on(error, wait=False)
        elif status > 501:
            self._leave_out(f"it answered {status}")
            # A runner's 502 is its engine's death, and the runner is about to start another.
            self._go_on(error, wait=backend.is_replica and status == 502)
        else:
            self.fail(error)

    def _leave_out(self, why: str) -> None:
        self._broken += 1
        self._fleet.prober.suspect(self._backend, why, self._model, self._api)

    def _doubt(self, why: str) -> None:
        """llama.cpp answers 500 to much bad input, with which a client could otherwise take every replica out."""
        self._broken += 1
        self._doubted = self._backend
        self._avoid += (self._backend,)
        self._backend.doubt = self._model, self._api, why

    def _failed(self, status: int, code: str, why: str) -> ApiError:
        message = f"backend {self._backend.name} failed before its answer was complete: {why}"
        return ApiError(status, code, message, headers=[self._backend.header])

    def _unavailable(self, error: Unreachable) -> ApiError:
        message = f"model {self._model!r} cannot answer now: {self._backend.name}: {error}"
        return ApiError(503, "model_unavailable", message, headers=[RETRY_AFTER])

    def _usable(self) -> list[Backend]:
        model, avoided = self._fleet.table.models.get(self._model), self._avoided()
        return [backend for backend in model.backends if backend not in avoided] if model else []

    def _finish(self) -> bool:
        """Ends the stream, if none of its tokens is missing."""
        stream, exchange = self._stream, self._exchange
        if not exchange.started or not isinstance(stream, ChunkStream):
            return False
        dialect = self._fleet.table.dialect(self._backend.engine)
        ending = Continuation(self._api, self._body, stream).ending(dialect)
        if ending is not None:
            self._close("ok")
            exchange.end(ending)
        return ending is not None

    def _go_on(self, failure: ApiError, *, wait: bool = True, remember: bool = True) -> None:
        """`wait`: whether to wait for a backend if none is up. `remember`: whether to tell this failure then."""
        ticket, stream = self._ticket, self._stream
        self._hang_up()
        if self._finish():
            return
        ticket.give_back()
        if self._first is None and self._exchange.started and stream is not None and stream.completion:
            self._first = self._backend
        if remember:
            self._failure = failure
        self._cuts += self._flowing and self._exchange.started
        spent = self._broken >= MAX_BROKEN or self._cuts > MAX_CUTS or ticket.retries >= MAX_TRIES
        if spent or not (wait or any(not backend.down for backend in self._usable())):
            self.fail(failure)
        elif not self._exchange.started:
            self._stream = None
            ticket.retries += 1
            self.start()
        elif isinstance(stream, ChunkStream):
            self._continue(stream, failure)
        else:
            self.fail(failure)

    def _continue(self, stream: ChunkStream, failure: ApiError) -> None:
        continuation = Continuation(self._api, self._body, stream)

        def hopeless(why: str) -> ApiError:
            return ApiError(failure.status, failure.code, f"{failure}; the answer cannot be continued: {why}")

        async def find() -> tuple[Backend, Dialect]:
            while True:
                model = self._fleet.table.models.get(self._model)
                if self._first and model and model.backends and not self._usable():
                    raise hopeless("no other replica runs the version of the model that began it")
                backend = self._ticket.take(self._avoided()) or await self._wait()
                dialect = self._fleet.table.dialect(await engine_of(backend, self._limits.connect))
                if continuation.suits(dialect):
                    return backend, dialect
                self._ticket.give_back()
                self._avoid += (backend,)
                if not self._usable():
                    raise hopeless("no backend's engine is known to go on from a given text")

        def ask(found: tuple[Backend, Dialect]) -> None:
            backend, dialect = found
            body, overlap = continuation.request(dialect)
            stream.resume(overlap)
            self._ticket.continued = 1
            self._ticket.retries += not was_flowing
            self._ask(backend, body, dialect)

        was_flowing = self._flowing
        if why := continuation.obstacle():
            self.fail(hopeless(why))
        else:
            self.after(find(), ask)
