"""The bookkeeping that every workflow does, and the planning that `Reconcile` does."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from llmgw.activities.control.signals import AUTHOR
from llmgw.activities.support import implements
from llmgw.control import cancelling
from llmgw.control.cluster import Cluster
from llmgw.control.planning import reconcile
from llmgw.proto import calls
from llmgw.proto.calls import Outcome, Planned, Progress, Receipt, Ref, Seen
from llmgw.store import events, operations, replica_failures
from llmgw.store.database import Store
from llmgw.util.errors import NotFound, Refused
from llmgw.util.tasks import Throttle

RECHECK_UNPLACED = 15.0
"""Room can appear with no new revision, as when another program frees memory, or a measured draw falls."""
SHARE = 0.15
"""Of a core. Each replica that starts or stops asks for a plan, and needs the rest to get on."""
S = TypeVar("S", bound=Seen)


async def read_intent(store: Store, ref: Ref, query: Callable[[Connection, int], S]) -> S:
    """Runs `query` on a snapshot, with the operation's generation in that snapshot."""

    def read(db: Connection) -> S:
        generation, seen = operations.generation_and_seen(db, ref.id)
        return query(db, generation).model_copy(update={"unacknowledged": seen < generation})

    return await store.read(read)


class Bookkeeping:
    """The activities that every workflow uses."""

    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store

    @implements(calls.ACKNOWLEDGE)
    async def acknowledge(self, receipt: Receipt) -> None:
        await self._store.write(operations.acknowledge_up_to, receipt.id, receipt.generation)

    @implements(calls.NOTE_STEP)
    async def note_step(self, progress: Progress) -> None:
        await self._store.write(operations.note_progress, progress)

    @implements(calls.FINISH)
    async def finish(self, outcome: Outcome) -> bool:
        return await self._store.write(operations.finish, outcome)

    @implements(calls.CANCEL)
    async def cancel(self, ref: Ref) -> str:
        """Whoever cancels in Temporal gets no answer, so a refusal goes into the events."""
        try:
            return (await self._store.write(cancelling.cancel, AUTHOR, ref.id)).outcome
        except (NotFound, Refused) as error:
            await self._store.write(events.record, AUTHOR, str(error))
            return str(error)


class Planning:
    """The activity of `Reconcile`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._pace = Throttle(SHARE, longest_wait=3.0)

    @implements(calls.PLAN_AND_COMMIT)
    async def plan_and_commit(self, ref: Ref) -> Planned:
        def paced() -> Planned:
            with self._pace.working():
                return self._round(ref)

        await self._pace.turn()
        return await asyncio.to_thread(paced)

    def _round(self, ref: Ref) -> Planned:
        store, now = self._cluster.store, time.time()
        with store.reading() as db:
            proposal = reconcile.propose(db, self._cluster.config, now)
        plan = proposal.plan
        summary = (
            f"{len(proposal.seen.replicas) + len(plan.start)} replicas placed, {len(plan.unplaced)} unplaced"
        )
        with store.writing() as db:
            if current := reconcile.commit(db, proposal):
                operations.acknowledge(db, ref.id)
            else:
                operations.acknowledge_up_to(db, ref.id, proposal.revision)
            replica_failures.forget_old_failures(db, now)
            operations.note_progress(db, Progress(id=ref.id, step=summary))
        waits = [RECHECK_UNPLACED] if plan.unplaced or plan.leaving else []
        waits += [plan.wake_at - now] if plan.wake_at else []
        # What a plan does can allow the next step, and its own commit raised the revision.
        waits += [0.0] if plan.start or plan.stop or not current else []
        return Planned(summary=summary, again_in=min(waits, default=None))
