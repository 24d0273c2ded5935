"""The bookkeeping that every workflow does, and the planning that `Reconcile` does."""

import asyncio
import time

from sqlalchemy import Connection

from llmgw.activities.support import implements
from llmgw.control.cluster import Cluster
from llmgw.control.planning import fleet
from llmgw.placement.planner import plan
from llmgw.proto import calls
from llmgw.proto.calls import Outcome, Planned, Progress, Ref
from llmgw.proto.fleet import Fleet, Plan
from llmgw.store import operations, replicas
from llmgw.util.tasks import Pace

RECHECK_UNPLACED = 15.0
"""Room can appear with no new revision, as when another program frees memory, or a measured draw falls."""
SHARE = 0.15
"""Of a core. Each replica that starts or stops asks for a plan, and needs the rest to get on."""
TRY_AGAIN_FOR = 0.1
"""A plan that took longer and was overtaken would be overtaken again."""


class Bookkeeping:
    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store

    @implements(calls.NOTE_STEP)
    async def note_step(self, progress: Progress) -> None:
        await self._store.write(operations.note_progress, progress)

    @implements(calls.FINISH)
    async def finish(self, outcome: Outcome) -> bool:
        return await self._store.write(operations.finish, outcome)


class Planning:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._pace = Pace(SHARE, longest_wait=3.0)

    @implements(calls.PLAN_AND_COMMIT)
    async def plan_and_commit(self, ref: Ref) -> Planned:
        def paced() -> Planned:
            with self._pace.working():
                return self._round(ref)

        await self._pace.turn()
        return await asyncio.to_thread(paced)

    def _round(self, ref: Ref) -> Planned:
        store, began = self._cluster.store, time.monotonic()
        while time.monotonic() - began < TRY_AGAIN_FOR:
            with store.reading() as db:
                revision, seen = operations.revision(db), fleet.snapshot(db, self._cluster.config)
            now = time.time()
            result = plan(seen, now)
            with store.writing() as db:
                if fleet.commit(db, revision, result):
                    return self._conclude(db, ref, seen, result, now)
        # The fleet changes faster than it can be planned. Holding the writers up for one plan always ends that.
        with store.writing() as db:
            seen, now = fleet.snapshot(db, self._cluster.config), time.time()
            result = plan(seen, now)
            fleet.commit(db, operations.revision(db), result)
            return self._conclude(db, ref, seen, result, now)

    @staticmethod
    def _conclude(db: Connection, ref: Ref, seen: Fleet, result: Plan, now: float) -> Planned:
        waits = [RECHECK_UNPLACED] if result.unplaced or result.leaving else []
        waits += [result.wake_at - now] if result.wake_at else []
        # What a plan does can allow the next step, and its own commit raised the revision.
        waits += [0.0] if result.start or result.stop else []
        summary = f"{len(seen.replicas) + len(result.start)} replicas placed, {len(result.unplaced)} unplaced"
        replicas.forget_old_failures(db, now)
        operations.acknowledge(db, ref.id)
        operations.note_progress(db, Progress(id=ref.id, step=summary))
        return Planned(summary=summary, again_in=min(waits, default=None))
