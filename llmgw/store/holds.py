"""Held domains."""

from typing import Any

from sqlalchemy import Connection, delete, select

from llmgw.proto.base import Message
from llmgw.proto.fleet import Keeps
from llmgw.proto.maintenance import HOLD
from llmgw.store.database import upsert
from llmgw.store.tables import holds


class Hold(Message):
    """Records that a domain is held: by whom, why, and how its nodes are drained."""

    domain: str
    drain: bool
    reason: str
    author: str
    since: float
    grace: float
    """For each node, from when the hold reaches it."""
    keeps: Keeps
    deadline: float | None
    """For the nodes that were in the domain when it was given."""
    deadline_after: float | None
    """For a node that comes later, from when the hold reaches it."""
    relabelled: list[str] | None
    """Nodes whose labels have left the domain during the hold. The machines may not have."""

    @property
    def owner(self) -> str:
        return HOLD + self.domain


def _find(db: Connection, *conditions: Any) -> list[Hold]:
    rows = db.execute(select(holds).where(*conditions).order_by(holds.c.domain))
    return [Hold.model_validate(dict(row)) for row in rows.mappings()]


def every(db: Connection) -> list[Hold]:
    return _find(db)


def get(db: Connection, domain: str) -> Hold | None:
    return next(iter(_find(db, holds.c.domain == domain)), None)


def put(db: Connection, hold: Hold) -> None:
    upsert(db, holds, {"domain": hold.domain}, **hold.model_dump(exclude={"domain"}))


def remove(db: Connection, domain: str) -> None:
    db.execute(delete(holds).filter_by(domain=domain))
