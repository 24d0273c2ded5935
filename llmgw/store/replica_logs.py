"""The logs of failed replicas. They outlast the replicas' own rows, so that a failure can be looked into later."""

import time

from sqlalchemy import Connection, delete, func, insert, select

from llmgw.store import clock
from llmgw.store.replicas import Replica
from llmgw.store.tables import replica_logs

MOST_OF_A_MODEL = 5
MOST_REPLICAS = 50
KEPT_FOR = 7 * 86400.0


def keep(db: Connection, replica: Replica, node: str, text: str) -> None:
    db.execute(delete(replica_logs).filter_by(replica=replica.id, node=node))
    # PostgreSQL's text cannot hold a NUL.
    row = {"replica": replica.id, "node": node, "model": replica.model, "text": text.replace("\0", "\ufffd")}
    db.execute(insert(replica_logs).values(**row, kept_at=time.time()))
    newest = (
        select(replica_logs.c.replica)
        .group_by(replica_logs.c.replica)
        .order_by(func.max(replica_logs.c.kept_at).desc())
    )
    of_the_model = newest.where(replica_logs.c.model == replica.model)
    for surplus in (of_the_model.offset(MOST_OF_A_MODEL), newest.offset(MOST_REPLICAS)):
        db.execute(delete(replica_logs).where(replica_logs.c.replica.in_(db.scalars(surplus).all())))


def get(db: Connection, replica: str) -> dict[str, str]:
    """The log of each of the replica's nodes."""
    query = select(replica_logs).filter_by(replica=replica).order_by(replica_logs.c.node)
    return {row.node: row.text for row in db.execute(query)}


def model_of(db: Connection, replica: str) -> str | None:
    model: str | None = db.scalar(select(replica_logs.c.model).filter_by(replica=replica).limit(1))
    return model


def forget_old(db: Connection, now: float) -> None:
    db.execute(delete(replica_logs).where(replica_logs.c.kept_at < clock.before(db, KEPT_FOR, now)))
