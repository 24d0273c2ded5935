"""The troubles that are being followed, and each receiver's queue of messages."""

from collections.abc import Mapping

from sqlalchemy import Connection, delete, func, insert, select, update

from llmgw.proto.base import Message
from llmgw.proto.notify import Notification, Trouble
from llmgw.store import clock
from llmgw.store.database import find, upsert
from llmgw.store.tables import notify
from llmgw.store.tables.notify import outbox

MOST_WAITING = 100
"""For each receiver. The oldest give way."""
KEPT = 86400.0
LEASE = 90.0
"""Longer than a send can take. A message whose server dies while sending it goes again after this."""
FIRST_RETRY = 5.0
LAST_RETRY = 300.0


class Waiting(Message):
    """A message that one receiver has yet to take."""

    receiver: str
    """A keyed digest of its URL."""
    number: int
    name: str
    notification: Notification
    created_at: float
    due: float
    failures: int
    error: str


def troubles(db: Connection) -> list[Trouble]:
    return [Trouble.model_validate(each) for each in db.scalar(select(notify.troubles.c.troubles)) or ()]


def save_troubles(db: Connection, found: list[Trouble]) -> None:
    upsert(db, notify.troubles, {"id": 1}, troubles=[each.model_dump() for each in found])


def enqueue(db: Connection, receivers: Mapping[str, str], notification: Notification, now: float) -> None:
    """`receivers` has each one's name by its digest."""
    for receiver, name in receivers.items():
        number = (db.scalar(select(func.max(outbox.c.number)).filter_by(receiver=receiver)) or 0) + 1
        own = {"receiver": receiver, "number": number, "name": name, "failures": 0, "error": ""}
        db.execute(
            insert(outbox).values(**own, notification=notification.model_dump(), created_at=now, due=now)
        )
        db.execute(
            delete(outbox).filter_by(receiver=receiver).where(outbox.c.number <= number - MOST_WAITING)
        )


def due(db: Connection, receiver: str, now: float) -> Waiting | None:
    """Only the oldest, so that no end arrives before its beginning."""
    oldest = select(outbox).filter_by(receiver=receiver).order_by(outbox.c.number).limit(1)
    # One that is due too far ahead was put off before the clock went back.
    return next((each for each in find(db, Waiting, oldest) if not now < each.due <= now + LAST_RETRY), None)


def claim(db: Connection, receiver: str, now: float) -> Waiting | None:
    """Keeps the other servers from sending it too."""
    if waiting := due(db, receiver, now):
        db.execute(update(outbox).filter_by(receiver=receiver, number=waiting.number).values(due=now + LEASE))
    return waiting


def sent(db: Connection, waiting: Waiting) -> None:
    db.execute(delete(outbox).filter_by(receiver=waiting.receiver, number=waiting.number))


def failed(db: Connection, waiting: Waiting, error: str, now: float) -> None:
    pause = min(FIRST_RETRY * 2 ** min(waiting.failures, 10), LAST_RETRY)
    one = update(outbox).filter_by(receiver=waiting.receiver, number=waiting.number)
    db.execute(one.values(failures=waiting.failures + 1, error=error, due=now + pause))


def failing(db: Connection, at_least: int, now: float) -> dict[str, str]:
    """The last error of each receiver that has failed so many times in a row and is still tried, by its name."""
    rows = select(outbox.c.name, outbox.c.error).where(outbox.c.failures >= at_least)
    return {row.name: row.error for row in db.execute(rows.where(outbox.c.due > now - LEASE))}


def forget(db: Connection, now: float) -> None:
    db.execute(delete(outbox).where(outbox.c.created_at < clock.before(db, KEPT, now)))
