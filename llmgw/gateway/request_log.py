"""Collects a worker's entries for the request log. `log_sender.py` takes them away about once a second."""

import time

import msgspec

from llmgw.gateway import auth
from llmgw.gateway.apis import APIS, COUNTERS, is_about_models
from llmgw.gateway.table import Table
from llmgw.proto.log_batch import CLIENT_LEFT, MOST_ENTRIES, Entry, Gap, LogBatch, arrival_of
from llmgw.proto.traffic import NO_MODEL, Outcome
from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange

STRANGERS_A_MINUTE = 600
"""How many requests with no valid key are logged. The others are only counted."""
STRANGERS_IN_BACKLOG = 10
"""The same while entries wait for a server, in a space that users' entries need."""


def note_end(entry: Entry, outcome: Outcome, error: ApiError | None, *, stalled: bool = False) -> None:
    """For any outcome but `ok`. Only the error's code is kept, since its message may quote the request."""
    if error is not None:
        entry.status, entry.error = error.status, error.code
    elif outcome == "aborted":
        entry.status, entry.error = CLIENT_LEFT, "client_stalled" if stalled else "client_left"
    else:
        # The backend's own last event told the client.
        entry.status, entry.error = 502, "backend_failed"


def after_wait(entry: Entry, seconds: float) -> Entry:
    """A copy whose times begin that much earlier, in the queue."""
    first_token = None if entry.first_token is None else entry.first_token + seconds
    return msgspec.structs.replace(
        entry, queue=entry.queue + seconds, first_token=first_token, total=entry.total + seconds
    )


def _api_of(path: bytes) -> bytes:
    """Never the client's own text."""
    if api := APIS.get(path) or COUNTERS.get(path):
        return api.path
    return b"/models" if is_about_models(path) else b""


class RequestLog:
    """Holds the entries of the requests that have ended, and keeps those of strangers within bounds."""

    def __init__(self, table: Table) -> None:
        self.entries: list[Entry] = []
        self.has_backlog = False
        self._table = table
        self._minute_ends = 0.0
        self._strangers = 0
        self._left_out: Gap | None = None

    def add_unadmitted(
        self, exchange: Exchange, outcome: Outcome, error: ApiError | None = None, model: str = NO_MODEL
    ) -> None:
        """For a request that got no `Ticket`. `model` must be one that exists."""
        path = exchange.path
        if path == b"/health":
            return
        key, arrival = auth.find_key(self._table, exchange), arrival_of(exchange.id)
        stranger = key is None or auth.has_ended(key) or (error is not None and error.status == 401)
        if stranger and not self._takes_stranger(arrival):
            return
        # The server knows revoked keys too, so their owners can see why they are refused.
        digest = key.sha256 if key else auth.offered_digest(exchange)
        total = max(time.time() - arrival, 0.0)
        entry = Entry(digest, model, exchange.id, _api_of(path), total=total, stranger=stranger)
        if outcome != "ok":
            note_end(entry, outcome, error)
        self.entries.append(entry)

    def _takes_stranger(self, arrival: float) -> bool:
        if (now := time.monotonic()) >= self._minute_ends:
            self._minute_ends, self._strangers = now + 60, 0
        if self._strangers < (STRANGERS_IN_BACKLOG if self.has_backlog else STRANGERS_A_MINUTE):
            self._strangers += 1
            return True
        if (gap := self._left_out) is None:
            self._left_out = Gap("strangers", arrival, arrival, 1)
        else:
            gap.since, gap.until = min(gap.since, arrival), max(gap.until, arrival)
            gap.requests += 1
        return False

    def batches(self) -> list[LogBatch]:
        """All that has ended since the last call."""
        entries, self.entries = self.entries, []
        found = [LogBatch(entries[at : at + MOST_ENTRIES], []) for at in range(0, len(entries), MOST_ENTRIES)]
        if self._left_out is not None:
            found.append(LogBatch([], [self._left_out]))
            self._left_out = None
        return found
