"""Slurm's queue as each machine last reported it, and the count of requeued jobs."""

from sqlalchemy import Connection, delete, func, select

from llmgw.proto.slurm_queue import Queue
from llmgw.store import wakeups
from llmgw.store.database import upsert
from llmgw.store.tables.lending import slurm_queue, slurm_requeues
from llmgw.store.wakeups import Changed


def get(db: Connection, node: str) -> Queue | None:
    found = db.scalar(select(slurm_queue.c.queue).filter_by(node=node))
    return None if found is None else Queue.model_validate(found)


def save(db: Connection, node: str, queue: Queue) -> None:
    upsert(db, slurm_queue, {"node": node}, queue=queue.model_dump(mode="json", exclude_defaults=True))
    wakeups.notify(db, Changed.SLURM_QUEUE)


def forget(db: Connection, node: str) -> None:
    if db.execute(delete(slurm_queue).filter_by(node=node)).rowcount:
        wakeups.notify(db, Changed.SLURM_QUEUE)


def note_requeues(db: Connection, node: str, reported: int) -> None:
    """A node that was reinstalled counts from zero again. Its total, like a removed node's, stays."""
    row = db.execute(select(slurm_requeues).filter_by(node=node)).first()
    earlier, total = (row.reported, row.total) if row else (0, 0)
    if reported != earlier:
        more = reported - earlier if reported > earlier else reported
        upsert(db, slurm_requeues, {"node": node}, reported=reported, total=total + more)


def requeues(db: Connection) -> int:
    return int(db.scalar(select(func.sum(slurm_requeues.c.total))) or 0)
