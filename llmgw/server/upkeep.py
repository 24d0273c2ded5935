"""What the server does on its own clock: begins repairs, renews its certificate and tidies up."""

import asyncio
import logging
import time

from sqlalchemy import Connection

from llmgw.control import installs
from llmgw.control.access import admin_token
from llmgw.control.cluster import Cluster
from llmgw.control.health import repairs
from llmgw.control.servers import check_company
from llmgw.server.presence import STALL
from llmgw.server.silence import steady_clock
from llmgw.server.state import renew_own
from llmgw.store import (
    clock,
    events,
    gpu_history,
    hearing,
    models,
    operations,
    replica_logs,
    schema,
    scripts,
    servers,
    sign_ins,
    wakeups,
)
from llmgw.store.decisions import Change
from llmgw.store.servers import Server
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

TICK = 1.0
AWAY = 10.0
"""After this long, Temporal gives a server's workflow tasks to another."""
TIDY_EVERY = 60.0
REPAIR_EVERY = 10.0
RETRY_INSTALL_AFTER = 300.0
OPERATIONS_KEPT = 7 * 86400.0
SERVERS_KEPT = 7 * 86400.0
EVENTS_KEPT = 400 * 86400.0


class Upkeep:
    """Begins repairs, renews the server's certificate and deletes old rows, each on its own timer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._repaired_at = steady_clock()

    async def run(self) -> None:
        tidied_at = None
        while True:
            try:
                await self._tick()
                if tidied_at is None or steady_clock() - tidied_at > TIDY_EVERY:
                    tidy = await self._cluster.store.read(self._prepare_tidy, tidied_at is None)
                    await self._cluster.store.write(tidy)
                    tidied_at = steady_clock()
            except (Unavailable, OSError) as error:
                log.warning("%s", error)
                await asyncio.sleep(STALL)
            await asyncio.sleep(TICK)

    async def _tick(self) -> None:
        await asyncio.to_thread(renew_own, self._cluster)
        await self._cluster.store.read(admin_token.update_file, self._cluster.config)
        if self._cluster.config.health.repair and steady_clock() - self._repaired_at > REPAIR_EVERY:
            await self._repair()

    async def _repair(self) -> None:
        store, config, self._repaired_at = self._cluster.store, self._cluster.config, steady_clock()
        if decision := await store.read(repairs.decide, config, time.time()):
            await store.write(repairs.carry_out, config, decision, time.time())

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
            hearing.forget_idle_listeners(db)

        return tidy


async def send_heartbeats(cluster: Cluster, own: Server) -> None:
    """Tells the other servers that this one is up. It ends the server once it is unfit to run beside them."""
    if not cluster.store.shared:
        await asyncio.Event().wait()
    beaten_at, wake_all_at = steady_clock(), None

    def beat(db: Connection, wake_all: bool) -> None:
        schema.refuse_newer(db)
        check_company(db, own)
        servers.beat(db, own)
        if wake_all:
            wakeups.anything_may_have_changed(db)

    while True:
        await asyncio.sleep(servers.BEAT_EVERY)
        due = wake_all_at is not None and steady_clock() > wake_all_at
        try:
            await cluster.store.write(beat, due)
        except Unavailable:
            continue
        if steady_clock() - beaten_at > AWAY:
            # Tasks from before a freeze still run here. One may record an intent as seen, for a workflow that
            # has moved to another server and will never hear of it.
            wake_all_at = steady_clock() + STALL
        elif due:
            wake_all_at = None
        beaten_at = steady_clock()
