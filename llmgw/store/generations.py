"""Raises operations' generations, which is what makes the sweep signal their workflows.

Only `operations` and `wakeups` use it.
"""

import time
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from llmgw.proto.base import Message
from llmgw.proto.calls import Ref
from llmgw.store.database import upsert
from llmgw.store.tables import operations

QUEUED = "queued"
"""The step of an operation whose workflow has yet to say anything."""

# Built once, since every change runs them, and building a query costs several times what running it does.
_ID = operations.c.id == bindparam("which")
_RAISE_ALL = (
    update(operations).where(operations.c.state == "running").values(generation=operations.c.generation + 1)
)
_RAISE = _RAISE_ALL.where(_ID)
_EARLIER = select(operations.c.generation, operations.c.state).where(_ID)


def start(db: Connection, ref: Ref, author: str, intent: Message | None = None) -> None:
    """Also starts an operation that is new or has ended."""
    if intent is None and db.execute(_RAISE, {"which": ref.id}).rowcount:
        return
    earlier = db.execute(_EARLIER, {"which": ref.id}).first()
    values: dict[str, Any] = {"generation": earlier.generation + 1 if earlier else 1}
    if earlier is None or earlier.state != "running":
        now = time.time()
        values |= {"kind": ref.kind, "subject": ref.subject, "author": author, "started_at": now}
        values |= {"seen": values["generation"] - 1, "state": "running", "step": QUEUED, "updated_at": now}
        values |= {"notes": [], "question": [], "cancelled": None}
    if intent is not None:
        values["intent"] = intent.model_dump(mode="json")
    upsert(db, operations, {"id": ref.id}, **values)


def wake(db: Connection, ids: Collection[str]) -> None:
    """Leaves those that have ended alone."""
    if ids:
        db.execute(_RAISE, [{"which": id} for id in ids])


def wake_all(db: Connection) -> None:
    db.execute(_RAISE_ALL)
