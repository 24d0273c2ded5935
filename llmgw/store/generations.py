"""Raises operations' generations, which is what makes the sweep signal their workflows.

Only `operations` and `wakeups` use it.
"""

import time
from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, select, update

from llmgw.proto.base import Message
from llmgw.proto.calls import Ref
from llmgw.store import bulk
from llmgw.store.tables import operations

QUEUED = "queued"
"""The step of an operation whose workflow has yet to say anything."""

# Built once, since every change runs them, and building a query costs several times what running it does.
_RAISE_ALL = (
    update(operations).where(operations.c.state == "running").values(generation=operations.c.generation + 1)
)
_RAISE = _RAISE_ALL.where(operations.c.id == bindparam("which"))
_RAISE_SOME = _RAISE_ALL.where(operations.c.id.in_(bulk.SOME))
_EARLIER = select(operations.c.id, operations.c.generation, operations.c.state).where(
    operations.c.id.in_(bulk.SOME)
)
_SET_INTENT = update(operations).where(operations.c.id == bindparam("which"))


def start(db: Connection, refs: Sequence[Ref], author: str, intents: Sequence[Message] = ()) -> None:
    """Also starts operations that are new or have ended. `intents` is empty, or has one for each."""
    if len(refs) != 1 or not db.execute(_RAISE, {"which": refs[0].id}).rowcount:
        _start_or_wake(db, {ref.id: ref for ref in refs}, author)
    if intents:
        given = zip(refs, intents, strict=True)
        db.execute(
            _SET_INTENT, [{"which": ref.id, "intent": each.model_dump(mode="json")} for ref, each in given]
        )


def _start_or_wake(db: Connection, refs: dict[str, Ref], author: str) -> None:
    earlier, now = bulk.rows(db, _EARLIER, refs), time.time()
    running = {id for id, _, state in earlier if state == "running"}
    wake(db, running)
    last = {id: generation for id, generation, _ in earlier}
    fresh = {"author": author, "started_at": now, "updated_at": now, "state": "running", "step": QUEUED}
    fresh |= {"notes": [], "question": [], "cancelled": None}
    rows = []
    for id, ref in refs.items():
        if id not in running:
            seen = last.get(id, 0)
            rows.append(
                {
                    "id": id,
                    "kind": ref.kind,
                    "subject": ref.subject,
                    "generation": seen + 1,
                    "seen": seen,
                    **fresh,
                }
            )
    bulk.put(db, operations, rows)


def wake(db: Connection, ids: Collection[str]) -> None:
    """Leaves those that have ended alone."""
    bulk.run(db, _RAISE_SOME, ids)


def wake_all(db: Connection) -> None:
    db.execute(_RAISE_ALL)
