"""What the server does on its own clock: notices silent nodes, begins repairs, renews its certificate and tidies up."""

import asyncio
import logging
import time

from sqlalchemy import Connection

from llmgw.control import installs
from llmgw.control.access import admin_token
from llmgw.control.cluster import Cluster
from llmgw.control.health import repairs
from llmgw.control.servers import check_company
from llmgw.security.keys import CLOCK_SKEW
from llmgw.server.silence import SilenceTracker
from llmgw.server.state import renew_own
from llmgw.store import (
    clock,
    events,
    gpu_history,
    models,
    nodes,
    operations,
    replica_logs,
    schema,
    scripts,
    servers,
    sign_ins,
    wakeups,
)
from llmgw.store.decisions import Change
from llmgw.store.nodes import Presence
from llmgw.store.servers import Server
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

TICK = 1.0
STALL = 5.0
AWAY = 10.0
"""After this long, Temporal gives a server's workflow tasks to another."""
TIDY_EVERY = 60.0
REPAIR_EVERY = 10.0
RETRY_INSTALL_AFTER = 300.0
OPERATIONS_KEPT = 7 * 86400.0
SERVERS_KEPT = 7 * 86400.0
EVENTS_KEPT = 400 * 86400.0
_RANK = {"here": 0, "unreachable": 1, "lost": 2}


def _clock() -> float:
    """It never leaps, and it counts the time that the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _clock_shuts_nodes_out(db: Connection, seen_at: list[float]) -> bool:
    """No node has been heard since the clock jumped, so it may be this server that refuses their certificates."""
    now = time.time()
    if any(abs(now - at) < CLOCK_SKEW for at in seen_at):
        return False
    return abs(clock.lead(db, CLOCK_SKEW)) > CLOCK_SKEW


class Upkeep:
    """Marks silent nodes, renews the server's certificate and deletes old rows, each on its own timer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._silence = SilenceTracker()
        self._looked_at = -STALL
        self._repaired_at = _clock()

    async def run(self) -> None:
        tidied_at = None
        while True:
            try:
                await self._tick()
                if tidied_at is None or _clock() - tidied_at > TIDY_EVERY:
                    tidy = await self._cluster.store.read(self._prepare_tidy, tidied_at is None)
                    await self._cluster.store.write(tidy)
                    tidied_at = _clock()
            except (Unavailable, OSError) as error:
                log.warning("%s", error)
                await asyncio.sleep(STALL)
            await asyncio.sleep(TICK)

    async def _tick(self) -> None:
        await asyncio.to_thread(renew_own, self._cluster)
        await self._cluster.store.read(admin_token.update_file, self._cluster.config)
        if await self._cluster.store.read(self._gone_quiet):
            await self._cluster.store.write(self._mark_quiet)
        if self._cluster.config.health.repair and _clock() - self._repaired_at > REPAIR_EVERY:
            await self._repair()

    async def _repair(self) -> None:
        store, config, self._repaired_at = self._cluster.store, self._cluster.config, _clock()
        if decision := await store.read(repairs.decide, config, time.time()):
            await store.write(repairs.carry_out, config, decision, time.time())

    def _gone_quiet(self, db: Connection) -> dict[str, Presence]:
        """Only changes for the worse: nothing but a report brings a node back."""
        timings, found, seen = self._cluster.config.timings, {}, nodes.last_seen(db)
        beats = (
            {server.id: server.seen_at for server in servers.every(db)} if self._cluster.store.shared else {}
        )
        now = _clock()
        # Silence counts only while we listen. After a freeze or a store that could not be read, every node
        # gets a full window again.
        if now - self._looked_at > STALL or _clock_shuts_nodes_out(db, [at for _, _, at in seen]):
            self._silence.start_again(now)
        self._looked_at = now
        # With our own beat: while that cannot be written, nor can the reports that any agent API takes.
        self._silence.observe({id: seen_at for id, _, seen_at in seen}, beats, now)
        for id, before, _ in seen:
            silence = self._silence.of(id, now)
            presence: Presence = "here" if silence < timings.unreachable_after else "unreachable"
            presence = "lost" if silence >= timings.lost_after else presence
            if _RANK[presence] > _RANK[before]:
                found[id] = presence
        return found

    def _mark_quiet(self, db: Connection) -> None:
        for id, presence in self._gone_quiet(db).items():
            nodes.set_presence(db, id, presence)
            events.record(db, operations.SYSTEM, f"node {id} is {presence}", node=id)

    def _prepare_tidy(self, db: Connection, first: bool) -> Change[None]:
        # A restart may have mended what made an install fail, such as the proxy's variables.
        retry_installs = installs.prepare_retry(
            db, self._cluster.config, 0.0 if first else RETRY_INSTALL_AFTER
        )
        unused_env, expired = models.with_unused_env(db), events.expired(db, clock.before(db, EVENTS_KEPT))

        def tidy(db: Connection) -> None:
            retry_installs(db)
            operations.forget(db, clock.before(db, OPERATIONS_KEPT))
            models.forget_deleted(db, clock.before(db, OPERATIONS_KEPT))
            models.forget_env(db, unused_env)
            events.forget(db, expired)
            replica_logs.forget_old(db, time.time())
            gpu_history.forget(db, time.time())
            scripts.forget_old(db, clock.before(db, OPERATIONS_KEPT))
            servers.forget(db, clock.before(db, SERVERS_KEPT))
            sign_ins.forget_expired(db)

        return tidy


async def send_heartbeats(cluster: Cluster, own: Server) -> None:
    """Tells the other servers that this one is up. It ends the server once it is unfit to run beside them."""
    if not cluster.store.shared:
        await asyncio.Event().wait()
    beaten_at, wake_all_at = _clock(), None

    def beat(db: Connection, wake_all: bool) -> None:
        schema.refuse_newer(db)
        check_company(db, own)
        servers.beat(db, own)
        if wake_all:
            wakeups.anything_may_have_changed(db)

    while True:
        await asyncio.sleep(servers.BEAT_EVERY)
        due = wake_all_at is not None and _clock() > wake_all_at
        try:
            await cluster.store.write(beat, due)
        except Unavailable:
            continue
        if _clock() - beaten_at > AWAY:
            # Tasks from before a freeze still run here. One may record an intent as seen, for a workflow that
            # has moved to another server and will never hear of it.
            wake_all_at = _clock() + STALL
        elif due:
            wake_all_at = None
        beaten_at = _clock()
