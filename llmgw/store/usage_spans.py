"""How the table `usage` holds time, so that a report of any period reads few rows.

All that is counted, however late, is first a row of the span `NEW`. After a quarter of an hour that row is added to one
row of each other span, and deleted. A report reads the new rows, and the widest sums that fit its period.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Double, cast, delete, func, literal, select

from llmgw.proto.chargeback import UNOBSERVED, Payer
from llmgw.store import buckets, bulk, clock
from llmgw.store.tables.traffic import usage

NEW, MINUTE, QUARTER, HOUR, DAY = 1, 60, 900, 3600, 86400
SUMS = (MINUTE, QUARTER, HOUR, DAY, 4 * DAY, 16 * DAY, 64 * DAY, 256 * DAY)
"""Each divides the next. They count from the epoch, so they belong to no time zone or calendar."""
KEPT = {NEW: 900.0, MINUTE: 2 * 86400.0, QUARTER: 100 * 86400.0}
"""The others are kept for ever, and so are the quarter hours in which a month may begin."""
ROWS_AT_ONCE = 2000
COUNTS = (
    *("requests", "prompt_tokens", "completion_tokens", "cached_tokens"),
    *("gpu_ms", "joules", "estimated_joules"),
)
_NOTHING = dict.fromkeys(COUNTS, 0)
_PAYER = [usage.c[name] for name in Payer._fields]
_END_OF_TIME = 2**40
_EARLIEST_ZONE, _LATEST_ZONE = 14 * HOUR, 12 * HOUR


class Piece(NamedTuple):
    """The rows of one span that start from `since` and before `until`. A report adds them, or takes them off."""

    span: int
    since: int
    until: int
    sign: int = 1

    @property
    def rows(self) -> ColumnElement[bool]:
        return (usage.c.span == self.span) & (usage.c.at >= self.since) & (usage.c.at < self.until)


def _ceiling(moment: int, span: int) -> int:
    return -(-moment // span) * span


def _rest_of_hour(moment: int, sign: int) -> list[Piece]:
    minute, quarter, hour = (_ceiling(moment, span) for span in (MINUTE, QUARTER, HOUR))
    return [Piece(MINUTE, minute, quarter, sign), Piece(QUARTER, quarter, hour, sign)]


def _whole_hours(since: int, until: int) -> Iterator[Piece]:
    for span, wider in pairwise(SUMS[SUMS.index(HOUR) :]):
        first, last = _ceiling(since, wider), buckets.floor(until, wider)
        if first >= last:
            yield Piece(span, since, until)
            return
        yield from (Piece(span, since, first), Piece(span, last, until))
        since, until = first, last
    yield Piece(SUMS[-1], since, until)


def pieces(since: float | None, until: float | None) -> list[Piece]:
    """An hour belongs to the period in which it starts, but for the finer rows that say otherwise.

    What one period takes off, the next one adds. So periods that meet add up, whichever finer rows are left.
    """
    start = int(since or 0)
    end = _ceiling(_END_OF_TIME, SUMS[-1]) if until is None else int(until)
    hours = _whole_hours(_ceiling(start, HOUR), _ceiling(end, HOUR))
    found = [Piece(NEW, start, end), *hours, *_rest_of_hour(start, 1), *_rest_of_hour(end, -1)]
    return [piece for piece in found if piece.since < piece.until or piece.span == NEW]


def enter(db: Connection, entries: Iterable[tuple[int, Payer, Mapping[str, int]]]) -> None:
    """Each has its time, and some of `COUNTS`. A correction of GPU time may be below zero."""
    rows = [{"span": NEW, "at": at, **payer._asdict(), **_NOTHING, **counts} for at, payer, counts in entries]
    if rows:
        db.execute(buckets.adding(db, usage, COUNTS), rows)


def add_to(db: Connection, span: int, *which: ColumnElement[bool], sign: int = 1) -> None:
    """Adds some rows to the sums of a wider span."""
    start = (usage.c.at - usage.c.at % literal(span, literal_execute=True)).label("start")
    sums = (buckets.capped(func.sum(cast(usage.c[name], Double))) * sign for name in COUNTS)
    rows = select(literal(span), start, *_PAYER, *sums).where(*which).group_by(start, *_PAYER)
    db.execute(buckets.adding(db, usage, COUNTS).from_select(["span", "at", *Payer._fields, *COUNTS], rows))


def _first_part(db: Connection, piece: Piece) -> tuple[Piece, bool]:
    """As much of it as one write may take, since other writers wait meanwhile, and whether more may be left.

    The part starts and ends at rows that exist. For a wide period, PostgreSQL would scan the whole table.
    """
    times = db.scalars(select(usage.c.at).where(piece.rows).order_by(usage.c.at).limit(ROWS_AT_ONCE)).all()
    if not times:
        return Piece(piece.span, 0, 0), False
    return Piece(piece.span, times[0], times[-1] + 1), len(times) == ROWS_AT_ONCE


def _quarters_before(db: Connection, until: int) -> Iterator[Piece]:
    """All but those in which a month begins somewhere, so that a past month stays exact in India or Nepal."""
    since = db.scalar(select(func.min(usage.c.at)).where(usage.c.span == QUARTER))
    month = datetime.fromtimestamp(until if since is None else since, UTC)
    month = month.replace(day=1, hour=0, minute=0, second=0)
    while (start := int(month.timestamp()) + _LATEST_ZONE) < until:
        month = (month + timedelta(days=31)).replace(day=1)
        yield Piece(QUARTER, start, min(int(month.timestamp()) - _EARLIEST_ZONE, until))


def roll_up(db: Connection, now: float) -> bool:
    """Adds new rows to the sums, and forgets old fine ones. It does a bounded part: True if there may be more."""
    new_from, minutes_from, quarters_from = (
        buckets.floor(clock.before(db, KEPT[span], now), wider)
        for span, wider in pairwise((NEW, MINUTE, QUARTER, HOUR))
    )
    due, more = _first_part(db, Piece(NEW, 0, new_from))
    add_to(db, MINUTE, due.rows, usage.c.at >= minutes_from)
    for span in SUMS[1:]:
        add_to(db, span, due.rows)
    db.execute(delete(usage).where(due.rows))
    if more:
        return True
    for old in (Piece(MINUTE, 0, minutes_from), *_quarters_before(db, quarters_from)):
        part, more = _first_part(db, old)
        db.execute(delete(usage).where(part.rows))
        if more:
            return True
    return False


def times_of(db: Connection, account: str) -> Iterator[tuple[int, list[int]]]:
    """Each span, with times at which the account has rows. It looks only inside the wider sums that have some."""
    found: list[int] = []
    for span, wider in ((NEW, None), (SUMS[-1], None), *reversed(list(pairwise(SUMS)))):
        query = select(usage.c.at).distinct().filter_by(span=span, account=account)
        if wider is None:
            found = list(db.scalars(query))
        else:
            inside = [at for start in found for at in range(start, start + wider, span)]
            parts = bulk.parts(inside, buckets.TIMES_AT_ONCE)
            found = [at for some in parts for at in db.scalars(query.where(usage.c.at.in_(some)))]
        yield span, found


def redate(db: Connection, after: float, by: float) -> None:
    """Moves what is dated later than `after`. Unobserved time there was made up by the clock, and goes."""
    for span in (NEW, *SUMS):
        late = Piece(span, math.floor(after) + 1, _END_OF_TIME).rows
        rows = db.execute(select(usage).where(late, usage.c.account != UNOBSERVED)).mappings().all()
        for wider in SUMS:
            if wider > span > NEW:
                add_to(db, wider, late, sign=-1)
        db.execute(delete(usage).where(late))
        moved = [{**row, "span": NEW, "at": int(max(min(row["at"] + by, after), 0))} for row in rows]
        if moved := [row for row in moved if any(row[name] for name in COUNTS)]:
            db.execute(buckets.adding(db, usage, COUNTS), moved)
