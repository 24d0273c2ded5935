"""What the servers have seen of their clock. Whatever is deleted by age takes its cut-off from here."""

import time

from sqlalchemy import Connection, func, select

from llmgw.host import clock
from llmgw.host.clock import Timeline
from llmgw.store import tables
from llmgw.store.database import upsert
from llmgw.store.tables.servers import clock as table
from llmgw.store.tables.servers import servers

SETTLES_IN = 600.0


def timeline(db: Connection) -> Timeline | None:
    stored = db.scalar(select(table.c.timeline))
    return Timeline.model_validate(stored) if stored else None


def save(db: Connection, new: Timeline) -> None:
    upsert(db, table, {"id": 1}, timeline=new.model_dump(mode="json"))


def last_activity(db: Connection) -> float | None:
    """For a store that has no timeline yet."""
    columns = (tables.events.events.c.at, tables.nodes.c.seen_at, servers.c.seen_at)
    times = [db.scalar(select(func.max(at))) for at in columns]
    return max((at for at in times if at is not None), default=None)


def before(db: Connection, seconds: float, now: float | None = None) -> float:
    """Whatever is dated earlier is at least `seconds` old. On a sound clock this is `now - seconds`."""
    plain = (time.time() if now is None else now) - seconds
    known = timeline(db)
    return min(plain, known.advanced(clock.read()).before(seconds)) if known else plain


def lead(db: Connection, seconds: float) -> float:
    """How far the jumps of the last `seconds` have put the clock ahead. Zero if they have cancelled out."""
    known = timeline(db)
    total = known.advanced(clock.read()).lead(seconds) if known else 0.0
    return total if abs(total) >= clock.LEAST_JUMP else 0.0


def is_unsettled(db: Connection) -> bool:
    """The clock has just jumped, and may yet be set right. What goes by the calendar waits meanwhile."""
    return bool(lead(db, SETTLES_IN))
