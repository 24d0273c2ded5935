"""Marks the nodes that have gone silent, at the very moment at which their time is up."""

import asyncio
import logging
import time
from collections.abc import Collection

from sqlalchemy import Connection

from llmgw.control.cluster import Cluster
from llmgw.security.keys import CLOCK_SKEW
from llmgw.server.agent_api.attendance import Attendance
from llmgw.server.probes import RunnerProber
from llmgw.server.silence import SilenceTracker, steady_clock
from llmgw.store import clock, events, nodes, operations, servers
from llmgw.store.nodes import Presence
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

TICK = 1.0
STALL = 5.0
_RANK = {"here": 0, "unreachable": 1, "lost": 2}


def _clock_shuts_nodes_out(db: Connection, seen_at: Collection[float]) -> bool:
    """No node has been heard since the clock jumped, so it may be this server that refuses their certificates."""
    now = time.time()
    if any(abs(now - at) < CLOCK_SKEW for at in seen_at):
        return False
    return abs(clock.lead(db, CLOCK_SKEW)) > CLOCK_SKEW


class PresenceWatch:
    """Only ever changes a node's presence for the worse: nothing but a report brings one back."""

    def __init__(self, cluster: Cluster, attendance: Attendance, prober: RunnerProber) -> None:
        self._store, self._timings = cluster.store, cluster.config.timings
        self._attendance, self._prober = attendance, prober
        self._silence = SilenceTracker(attendance.last_heard)
        self._looked_at = -STALL
        self._signs: dict[str, float] = {}
        self._next_look = 0.0

    async def run(self) -> None:
        while True:
            try:
                if found := await self._store.read(self.look, steady_clock()):
                    await self._store.write(self.mark, found)
                self._prober.looked.set()
            except Unavailable as error:
                log.warning("%s", error)
                await asyncio.sleep(STALL)
            await asyncio.sleep(max(self._next_look - steady_clock(), 0.05))

    def look(self, db: Connection, now: float) -> dict[str, Presence]:
        self._signs, before = nodes.signs_of_life(db), nodes.absences(db)
        beats = {server.id: server.seen_at for server in servers.every(db)} if self._store.shared else {}
        # Silence counts only while we listen. After a freeze or a store that could not be read, every node
        # gets a full window again.
        if now - self._looked_at > STALL or _clock_shuts_nodes_out(db, self._signs.values()):
            self._silence.start_again(now)
        self._looked_at, self._next_look = now, now + TICK
        # With our own beat: while that cannot be written, nor can the reports that any agent API takes.
        self._silence.observe(self._signs, beats, now)
        found, late = {}, self._attendance.late(now)
        for id in self._silence.unchanged(now):
            silence = self._silence.of(id, now)
            presence: Presence = "here" if silence < self._timings.unreachable_after else "unreachable"
            presence = "lost" if silence >= self._timings.lost_after else presence
            if _RANK[presence] > _RANK[before.get(id, "here")]:
                found[id] = presence
            if silence > self._attendance.late_after and id not in before:
                late.add(id)
            if presence == "here":
                self._next_look = min(self._next_look, now + self._timings.unreachable_after - silence)
        self._prober.late = late
        return found

    def mark(self, db: Connection, found: dict[str, Presence]) -> None:
        # A report, or another server's verdict, may have come since the look.
        signs, before = nodes.signs_of_life(db, found), nodes.absences(db)
        if steady_clock() - self._looked_at > STALL:
            return
        for id, presence in found.items():
            if signs.get(id) == self._signs[id] and _RANK[presence] > _RANK[before.get(id, "here")]:
                nodes.set_presence(db, id, presence)
                events.record(db, operations.SYSTEM, f"node {id} is {presence}", node=id)
        # In the same transaction, so that one plan both learns of the silence and replaces what is dead.
        self._prober.record(db)
