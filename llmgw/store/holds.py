"""Held domains."""

from sqlalchemy import Connection, delete, select

from llmgw.proto.base import Message
from llmgw.proto.fleet import Keeps
from llmgw.proto.maintenance import HOLD
from llmgw.store import wakeups
from llmgw.store.database import find, find_one, upsert
from llmgw.store.tables import holds
from llmgw.store.wakeups import Changed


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


def every(db: Connection) -> list[Hold]:
    return find(db, Hold, select(holds).order_by(holds.c.domain))


def get(db: Connection, domain: str) -> Hold | None:
    return find_one(db, Hold, select(holds).filter_by(domain=domain))


def put(db: Connection, hold: Hold) -> None:
    upsert(db, holds, {"domain": hold.domain}, **hold.model_dump(exclude={"domain"}))
    wakeups.notify(db, Changed.HOLD, hold.domain)


def remove(db: Connection, domain: str) -> None:
    db.execute(delete(holds).filter_by(domain=domain))
    wakeups.notify(db, Changed.HOLD, domain)
