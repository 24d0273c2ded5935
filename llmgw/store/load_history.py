"""The most requests that each model had at a time, minute by minute. A minute with no row is unknown."""

from collections.abc import Mapping

from sqlalchemy import Connection, delete, select

from llmgw.store import buckets, clock
from llmgw.store.database import upsert
from llmgw.store.tables.lending import load_history

STEP = 60
KEPT = 31 * 86400.0


def note(db: Connection, load: Mapping[str, int], now: float) -> bool:
    """True if this is the minute's first load, or raises one of its peaks."""
    at = buckets.floor(now, STEP)
    earlier: dict[str, int] | None = db.scalar(select(load_history.c.peaks).filter_by(at=at))
    peaks = dict(earlier or {})
    peaks |= {model: requests for model, requests in load.items() if requests > peaks.get(model, 0)}
    if peaks != earlier:
        upsert(db, load_history, {"at": at}, peaks=peaks)
    return peaks != earlier


def between(db: Connection, since: float, until: float) -> dict[int, dict[str, int]]:
    """By the start of each minute, in order. A model with no requests has no entry."""
    rows = select(load_history).where(load_history.c.at.between(buckets.floor(since, STEP), int(until)))
    return {row.at: row.peaks for row in db.execute(rows.order_by(load_history.c.at))}


def forget(db: Connection, now: float) -> None:
    db.execute(delete(load_history).where(load_history.c.at < int(clock.before(db, KEPT, now))))
