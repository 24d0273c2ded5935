"""Intents, and how far each has got.

`request` raises an operation's generation. The sweep signals its workflow until the workflow has recorded
that generation with `acknowledge`, so an intent needs no more than its own transaction to be safe.
"""

import time
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from llmgw.proto.base import Message
from llmgw.proto.calls import RECONCILE, Outcome, Progress, Ref
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.events import SYSTEM as SYSTEM
from llmgw.proto.views import OperationState
from llmgw.store import bulk, events, failures, generations, wakeups
from llmgw.store.database import find
from llmgw.store.generations import QUEUED as QUEUED
from llmgw.store.tables import grants, machines, operations, signals
from llmgw.store.wakeups import Changed

_AWAITED = {
    "DrainNode": Changed.DRAIN_ENDED,
    "InstallEngine": Changed.INSTALL_ENDED,
    "MaintainNode": Changed.TURN_ENDED,
}
"""The kinds of operation whose end others wait for."""


class Operation(Ref):
    """An operation's row: its intent, and its workflow's last word."""

    intent: dict[str, Any] | None
    generation: int
    seen: int
    state: OperationState
    cancelled: bool | None
    step: str
    notes: list[str]
    question: list[FabricSuggestion]
    author: str
    started_at: float
    updated_at: float

    @property
    def ref(self) -> Ref:
        return Ref(id=self.id, kind=self.kind, subject=self.subject)


# Built once, since every change runs them, and building a query costs several times what running it does.
_ID, _RUNNING = operations.c.id == bindparam("which"), operations.c.state == "running"
_ONE = select(operations).where(_ID)
_EVERY = select(operations).order_by(operations.c.started_at, operations.c.id)
_SOME = _EVERY.where(operations.c.id.in_(bulk.SOME))
_SEE = update(operations).where(_ID).values(seen=operations.c.generation).returning(operations.c.generation)
_SEE_UP_TO = (
    update(operations).where(_ID, operations.c.seen < bindparam("read")).values(seen=bindparam("read"))
)
_NOTE = update(operations).where(_ID, _RUNNING)
_GENERATION = select(operations.c.generation, operations.c.seen).where(_ID)
_UNSEEN = _EVERY.where(_RUNNING, operations.c.seen < operations.c.generation)


def _find(db: Connection, *conditions: Any) -> list[Operation]:
    return find(db, Operation, _EVERY.where(*conditions))


def get(db: Connection, id: str) -> Operation | None:
    row = db.execute(_ONE, {"which": id}).first()
    return Operation.model_validate(row._asdict()) if row else None


def among(db: Connection, ids: Collection[str]) -> list[Operation]:
    return [Operation.model_validate(row._asdict()) for row in bulk.rows(db, _SOME, ids)]


def of_kind(db: Connection, kind: str) -> list[Operation]:
    return _find(db, operations.c.kind == kind)


def running(db: Connection) -> list[Operation]:
    return _find(db, _RUNNING)


def running_ids(db: Connection) -> set[str]:
    return set(db.scalars(select(operations.c.id).where(_RUNNING)))


def running_among(db: Connection, ids: Collection[str]) -> set[str]:
    return {id for (id,) in bulk.rows(db, _SOME.with_only_columns(operations.c.id).where(_RUNNING), ids)}


def unseen(db: Connection) -> list[Operation]:
    return find(db, Operation, _UNSEEN)


def count_unseen(db: Connection) -> int:
    return db.scalar(_UNSEEN.with_only_columns(func.count()).order_by(None)) or 0


def recent(db: Connection, ended_since: float, but: tuple[str, ...] = ()) -> list[Operation]:
    """`but` names kinds to leave out."""
    return _find(db, _RUNNING | (operations.c.updated_at >= ended_since), operations.c.kind.not_in(but))


def request(db: Connection, ref: Ref, author: str = SYSTEM, intent: Message | None = None) -> None:
    """Starts the operation, or tells it to read the store again."""
    request_all(db, [ref], author, () if intent is None else [intent])


def request_all(
    db: Connection, refs: Sequence[Ref], author: str = SYSTEM, intents: Sequence[Message] = ()
) -> None:
    generations.start(db, refs, author, intents)
    wakeups.notify_all(
        db, Changed.INSTALL_TARGET, [ref.subject for ref in refs if ref.kind == "InstallEngine"]
    )


def save_intent(db: Connection, id: str, intent: Message) -> None:
    """For a workflow's own progress, which needs no signal."""
    db.execute(update(operations).filter_by(id=id).values(intent=intent.model_dump(mode="json")))


def wake(db: Connection, ids: Collection[str]) -> None:
    """For news that is not in the store. Operations that have ended stay so."""
    generations.wake(db, ids)


def acknowledge(db: Connection, id: str) -> int:
    """Records that the workflow has seen the present generation, and returns it."""
    return db.scalar(_SEE, {"which": id}) or 0


def acknowledge_up_to(db: Connection, id: str, generation: int) -> None:
    """For a workflow that has read a snapshot, which later intents may have overtaken."""
    db.execute(_SEE_UP_TO, {"which": id, "read": generation})


def generation_and_seen(db: Connection, id: str) -> tuple[int, int]:
    """The present one, and the last that the workflow has acknowledged."""
    row = db.execute(_GENERATION, {"which": id}).first()
    return (row.generation, row.seen) if row else (0, 0)


def generation(db: Connection, id: str) -> int:
    return db.scalar(_GENERATION, {"which": id}) or 0


def note_progress(db: Connection, progress: Progress) -> None:
    values = progress.model_dump(mode="json", exclude={"id"}) | {"updated_at": time.time()}
    db.execute(_NOTE, values | {"which": progress.id})


def finish(db: Connection, outcome: Outcome, leaves: Message | None = None) -> bool:
    """False if a later intent has overtaken the outcome. `leaves` becomes the intent, for those who look later."""
    operation = get(db, outcome.id)
    if operation is None or operation.state != "running":
        return True
    if operation.generation != outcome.generation:
        return False
    state = "failed" if outcome.failed else "done"
    values = {"state": state, "cancelled": outcome.cancelled, "step": outcome.step, "updated_at": time.time()}
    if leaves is not None:
        values["intent"] = leaves.model_dump(mode="json")
    db.execute(update(operations).filter_by(id=outcome.id).values(values))
    db.execute(delete(grants).filter_by(operation=outcome.id))
    if operation.kind in _AWAITED:
        wakeups.notify(db, _AWAITED[operation.kind], operation.subject)
    # A replica's failure is counted and recorded when it happens, which is long before its workflow ends.
    if operation.kind != "Replica":
        _note_end(db, operation, outcome)
    return True


def _note_end(db: Connection, operation: Operation, outcome: Outcome) -> None:
    kind, subject, node = operation.kind, operation.subject, None
    end = "is done"
    if outcome.cancelled:
        end = "was cancelled"
    elif outcome.failed:
        end = "failed"
        failures.add(db, kind)
    if kind == "OnboardNode":
        node = db.scalar(select(machines.c.node).filter_by(address=subject))
    elif kind in ("AcceptGpus", "InstallEngine", "DrainNode", "MaintainNode", "RemoveNode", "SlurmHandover"):
        node = subject.partition("/")[0]
    what = f"{operation.id} {end}: {outcome.step}"
    events.record(db, SYSTEM, what, node=node, model=subject if kind == "StageWeights" else None)


def forget(db: Connection, ended_before: float) -> None:
    db.execute(
        delete(operations).where(operations.c.state != "running", operations.c.updated_at < ended_before)
    )
    db.execute(delete(signals).where(signals.c.operation.not_in(select(operations.c.id))))


def replan(db: Connection) -> None:
    """Raises the fleet's revision, which is `Reconcile`'s generation, so that it plans again.

    For what is not in the store, such as the time or server.yaml. `wakeups` covers the rest.
    """
    request(db, RECONCILE)


def revision(db: Connection) -> int:
    return generation(db, RECONCILE.id)


def grant(db: Connection, operation: str, nodes: list[str], digests: set[str]) -> None:
    """Lets `nodes` fetch these files from the cache until `operation` ends."""
    db.execute(delete(grants).filter_by(operation=operation))
    if rows := [{"operation": operation, "node": node, "sha256": each} for node in nodes for each in digests]:
        db.execute(insert(grants), rows)


def granted(db: Connection, node: str, *digests: str) -> bool:
    found = select(grants.c.sha256).where(grants.c.node == node, grants.c.sha256.in_(digests))
    return set(db.scalars(found)) == set(digests)
