"""Keeps the log within its bounds. What is due is found in a read, and deleted a bounded part at a time."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, delete, func, select, tuple_

from llmgw.store.request_log import rows
from llmgw.store.request_log.search import nanoseconds
from llmgw.store.tables.request_log import gaps, requests, results, size, sources

AT_ONCE = 20_000
MOST_GAPS = 50_000
"""Of each cause."""

Condition = ColumnElement[bool]
_ID = (requests.c.at, requests.c.nonce)
_NEXT_USED = (
    select(requests.c.source).where(requests.c.source >= sources.c.id).order_by(requests.c.source).limit(1)
)
# One look into the index for each source. PostgreSQL would turn a NOT EXISTS into a join with the whole log.
_UNUSED = _NEXT_USED.correlate(sources).scalar_subquery().is_distinct_from(sources.c.id)


class Bounds(NamedTuple):
    """What the log may hold."""

    since: float
    until: float
    """Later rows are from a gateway with a wrong clock, and would never grow old."""
    rows: int
    strangers: int
    """They come on top of `rows`, so that they push out only each other."""


def count(db: Connection) -> int:
    return (db.scalar(select(size.c.requests)) or 0) if rows.exists(db) else 0


def _first(db: Connection, most: int, *among: Condition, order: Any = _ID) -> Condition | None:
    """Matches the oldest of the requests. None if there are none."""
    ids = select(*_ID).where(*among).order_by(*order).limit(min(most, AT_ONCE)).subquery()
    if last := db.execute(select(ids).order_by(ids.c.at.desc(), ids.c.nonce.desc()).limit(1)).first():
        return and_(*among, requests.c.at <= last.at, tuple_(*_ID) <= tuple(last))
    return None


def due(db: Connection, bounds: Bounds) -> Condition | None:
    """Matches the next requests to delete. None if the log is within its bounds."""
    if not (total := count(db)):
        return None
    for outside in (requests.c.at < nanoseconds(bounds.since), requests.c.at > nanoseconds(bounds.until)):
        if (found := _first(db, AT_ONCE, outside)) is not None:
            return found
    # With the ids in the statement, PostgreSQL knows how few rows they have, and reads their index.
    theirs = requests.c.result.in_(db.scalars(select(results.c.id).where(results.c.stranger)).all())
    strangers = db.scalar(select(func.count()).select_from(requests).where(theirs)) or 0
    if (excess := total - strangers - bounds.rows) > 0:
        return _first(db, excess)
    if (excess := strangers - bounds.strangers) > 0:
        # The sum keeps the database from looking for them in the whole log, by time.
        return _first(db, excess, theirs, order=(requests.c.at + 0, requests.c.nonce))
    return None


def remove(db: Connection, condition: Condition) -> int:
    removed = db.execute(delete(requests).where(condition)).rowcount
    rows.count_change(db, -removed)
    return removed


def unused_sources(db: Connection) -> list[int]:
    return list(db.scalars(select(sources.c.id).where(_UNUSED).limit(AT_ONCE)))


def forget(db: Connection, unused: list[int], before: float) -> None:
    """Deletes the names that no request has any more, and old gaps."""
    db.execute(delete(sources).where(sources.c.id.in_(unused), _UNUSED))
    db.execute(delete(results).where(results.c.id.not_in(select(sources.c.result).distinct())))
    for cause in ("backlog", "strangers"):
        newest = select(gaps.c.until).filter_by(cause=cause).order_by(gaps.c.until.desc())
        last = max(before, db.scalar(newest.offset(MOST_GAPS).limit(1)) or 0)
        db.execute(delete(gaps).where(gaps.c.cause == cause, gaps.c.until <= last))
