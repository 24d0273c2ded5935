"""Which backends a request may try, and how many."""

import msgspec

from llmgw.gateway.admission import Ticket
from llmgw.gateway.apis import Api
from llmgw.gateway.attempt import Attempt
from llmgw.gateway.backends import Backend
from llmgw.gateway.continuation import Continuation, cannot_continue, engine_of
from llmgw.gateway.dialects import Dialect
from llmgw.gateway.failures import Cause, Failure, unavailable
from llmgw.gateway.probes import Prober
from llmgw.gateway.table import Table
from llmgw.proto.log_batch import LONGEST_TEXT
from llmgw.relay.errors import ApiError

MAX_FAILURES = 2
"""In a row, with no token. One may be bad luck. After two, the request may be what breaks them."""
MAX_CUTS = 3
MAX_TRIES = 32
"""Counts the backends that never took the request too."""


class Failover(msgspec.Struct, eq=False):
    """Finds one request a backend, and another after each failure. It also has failed backends probed."""

    _table: Table
    _prober: Prober
    _ticket: Ticket
    _api: Api
    _model: str
    adapter: str | None
    _peers: list[Backend]
    """The backends that were listed together with the one that gives the first tokens."""
    _first: Backend | None = None
    """That one, once the stream has been cut."""
    _excluded: tuple[Backend, ...] = ()
    _failures: int = 0
    _cuts: int = 0
    _error: ApiError | None = None
    """Of the last backend that took the request. It tells the client more than that no other was found."""
    _doubted: Backend | None = None
    """The last one whose failure may be the request's fault, until another shows that it is not."""

    def __contains__(self, backend: object) -> bool:
        """Whether the request must avoid a backend, which may be one that appears while it waits."""
        if not isinstance(backend, Backend) or backend in self._excluded:
            return True
        if self.adapter is not None and self.adapter not in backend.adapters:
            return True
        return self._first is not None and not self._serves_the_same(self._first, backend)

    def _serves_the_same(self, first: Backend, other: Backend) -> bool:
        if first.is_replica:
            return other.is_replica and other.version == first.version
        # Endpoints have no versions. Those that were listed together serve the same.
        return any((peer.url, peer.model) == (other.url, other.model) for peer in self._peers)

    def _candidates(self) -> list[Backend]:
        model = self._table.models.get(self._model)
        return [backend for backend in model.backends if backend not in self] if model else []

    def take(self) -> Backend | None:
        """A backend with a free slot. After None, call `wait`."""
        # A tuple where that will do spares the usual request a call for each backend.
        return self._ticket.take(self._excluded if self.adapter is None and self._first is None else self)

    async def wait(self) -> Backend:
        try:
            return await self._ticket.wait(self)
        except ApiError as error:
            if error.status >= 500 and self._error is not None:
                raise self._error from None
            if error.status == 503 and self.adapter is not None and not self._candidates():
                message = f"no replica of {self._model!r} has loaded the adapter {self.adapter!r} yet"
                raise ApiError(503, "model_unavailable", message, retry_after=2) from None
            raise

    async def wait_to_continue(
        self, continuation: Continuation, error: ApiError, timeout: float
    ) -> tuple[Backend, Dialect]:
        """A backend that can continue the stream that `error` cut. `timeout` is for asking which engine it has."""
        while True:
            model = self._table.models.get(self._model)
            if self._first and model and model.backends and not self._candidates():
                raise cannot_continue(error, "no other replica runs the version of the model that began it")
            backend = self.take() or await self.wait()
            dialect = self._table.dialect(await engine_of(backend, timeout))
            if continuation.suits(dialect):
                return backend, dialect
            self._ticket.free_slot()
            self._excluded += (backend,)
            if not self._candidates():
                raise cannot_continue(error, "no backend's engine is known to go on from a given text")

    def note_peers(self, endpoint: Backend) -> None:
        """Call it as an endpoint is asked, since the table may have changed while the request waited."""
        if self._first is None and endpoint not in self._peers:
            model = self._table.models.get(self._model)
            self._peers = model.backends if model and endpoint in model.backends else [endpoint]

    def answered(self) -> None:
        self._failures = 0
        if self._doubted is not None:
            why = "it failed a request that another backend answered"
            self._prober.suspect(self._doubted, why, self._model, self._api)
            self._doubted = None

    def record(self, backend: Backend, failure: Failure) -> ApiError:
        """Keeps this request, or all, away from the backend. Returns what the client gets if no other is tried."""
        self._ticket.entry.failure = f"{backend.name}: {failure.why}"[:LONGEST_TEXT]
        if failure.cause is Cause.UNREACHABLE:
            self._prober.suspect(backend, failure.why, self._model, None)
            return self._error or unavailable(self._model, f"{backend.name}: {failure.why}")
        if failure.cause is Cause.UNCLEAR:
            self._doubted = backend
            self._excluded += (backend,)
            backend.doubt = self._model, self._api, failure.why
        else:
            self._prober.suspect(backend, failure.why, self._model, self._api)
        self._failures += 1
        self._error = failure.error
        return failure.error

    def record_cut(self, attempt: Attempt) -> None:
        """Once the client has had a token, only the same version of the model may go on."""
        if self._first is None and attempt.stream is not None and attempt.stream.completion:
            self._first = attempt.backend
        if attempt.flowing:
            self._cuts += 1

    def may_try_again(self, failure: Failure) -> bool:
        if self._failures >= MAX_FAILURES or self._cuts > MAX_CUTS or self._ticket.entry.retries >= MAX_TRIES:
            return False
        # These may be back in a moment, so they are worth a wait even if no other backend is up.
        if failure.cause in (Cause.UNREACHABLE, Cause.DIED):
            return True
        return any(not backend.down for backend in self._candidates())
