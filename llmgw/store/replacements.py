"""The marks on replicas that a restart or a rebalancing wants replaced."""

from collections.abc import Collection

from sqlalchemy import Connection, select, update

from llmgw.proto.replacing import Mark
from llmgw.store import wakeups
from llmgw.store.tables import replicas
from llmgw.store.wakeups import Changed


def mark(db: Connection, ids: Collection[str], new: Mark | None) -> None:
    db.execute(update(replicas).where(replicas.c.id.in_(ids)).values(mark=new and new.model_dump()))
    wakeups.notify(db, Changed.MARKS)


def marked(db: Connection, operation: str) -> list[str]:
    rows = db.execute(select(replicas.c.id, replicas.c.mark).where(replicas.c.mark.is_not(None)))
    return sorted(row.id for row in rows if row.mark["operation"] == operation)
