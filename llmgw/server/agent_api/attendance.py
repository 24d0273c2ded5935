"""Which nodes report to this server on time. The store is told only when one begins or ceases to."""

import secrets
import time
from collections.abc import Set

from sqlalchemy import Connection

from llmgw.server.silence import LATE_BY, longest_pause
from llmgw.store import hearing, nodes


class Attendance:
    """Notes each report's time in memory, and keeps this server's list of punctual nodes in the store."""

    def __init__(self, unreachable_after: float) -> None:
        self.late_after = longest_pause(unreachable_after) + LATE_BY
        self._id = secrets.token_hex(8)
        self._heard: dict[str, float] = {}
        """By the steady clock."""
        self._listed: set[str] = set()
        self._dropped: dict[str, float] = {}
        """The time that was stored for each node that became late here."""
        self._written_at = 0.0
        self.in_doubt = False
        """The last `write` may have been rolled back."""

    def hear(self, node: str, now: float) -> None:
        self._heard[node] = now

    def last_heard(self, node: str, stored: float) -> float | None:
        """By the steady clock, if the node became late here and `stored` shows that nobody has heard it since."""
        return self._heard.get(node) if self._dropped.get(node) == stored else None

    def late(self, now: float) -> set[str]:
        """Those that the store has yet to be told of."""
        return {node for node in self._listed if now - self._heard[node] > self.late_after}

    def has_news(self, fresh: Set[str]) -> bool:
        return bool(fresh or self._listed or self.in_doubt)

    def write(self, db: Connection, fresh: Set[str], now: float) -> None:
        """`fresh` has the nodes that have reported since the last call."""
        wall = time.time()
        # Another server may have taken some over.
        if self.in_doubt or hearing.count(db, self._id) != len(self._listed):
            self._listed, self.in_doubt = hearing.nodes_of(db, self._id), False
        heard, listed = self._heard, self._listed
        late = {node for node in listed | set(fresh) if now - heard[node] > self.late_after}
        # After the clock has gone back, every stored time is in the future.
        added = set(fresh) - late - (listed if wall >= self._written_at else set())
        times = {node: wall - (now - heard[node]) for node in added | late}
        nodes.heard(db, times, {})
        hearing.drop(db, self._id, late)
        hearing.add(db, self._id, added)
        self._dropped.update({node: times[node] for node in late})
        self._listed, self._written_at = (listed | added) - late, wall
        if self._listed:
            hearing.vouch(db, self._id, wall - (now - min(map(heard.__getitem__, self._listed))))
