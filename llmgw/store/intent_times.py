"""When each subject was last commanded. A signal can be handled late or twice, and must not undo what came after."""

from collections.abc import Iterable

from sqlalchemy import Connection, select

from llmgw.store import bulk
from llmgw.store.tables import intent_times


def stamp(db: Connection, subject: str, at: float) -> None:
    stamp_all(db, [subject], at)


def stamp_all(db: Connection, subjects: Iterable[str], at: float) -> None:
    bulk.put(db, intent_times, [{"subject": subject, "at": at} for subject in subjects])


def last(db: Connection, subject: str) -> float:
    return db.scalar(select(intent_times.c.at).filter_by(subject=subject)) or 0.0
