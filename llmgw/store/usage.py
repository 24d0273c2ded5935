"""Usage by account, key, model and group. The group is the one that was charged then, and never changes."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from sqlalchemy import ColumnElement, Connection, Double, cast, func, or_, select, union_all, update

from llmgw.proto.chargeback import SHOWN_FOR_NONE, UNKNOWN, Only, Payer
from llmgw.proto.traffic import MOST, Batch, UsagePoint, UsageView
from llmgw.store import buckets, bulk, gpu_time, keys, usage_spans
from llmgw.store.tables.traffic import usage
from llmgw.store.usage_spans import COUNTS, DAY, KEPT, MINUTE, NEW, SUMS, Piece

_OF_REQUESTS = COUNTS[:4]


def add(db: Connection, batches: Sequence[Batch]) -> None:
    owners = keys.owners(db, {use.key for batch in batches for use in batch.usage})
    entries, done = [], []
    for batch in batches:
        for use in batch.usage:
            owner = owners.get(use.key, keys.Owner(None, UNKNOWN))
            payer = Payer(owner.account or "", owner.name, use.model, owner.group_of(use) or "")
            entries.append((int(batch.at), payer, {name: getattr(use, name) for name in _OF_REQUESTS}))
            done.append(
                gpu_time.Work(payer, use.prompt_tokens + use.completion_tokens, batch.at, use.seconds)
            )
    usage_spans.enter(db, entries)
    gpu_time.note_work(db, done, time.time())


def rename_account(db: Connection, account: str, new_name: str) -> None:
    for span, times in usage_spans.times_of(db, account):
        rows = update(usage).filter_by(span=span, account=account).values(account=new_name)
        for some in bulk.parts(times, buckets.TIMES_AT_ONCE):
            db.execute(rows.where(usage.c.at.in_(some)))
    gpu_time.rename_account(db, account, new_name)


def redate(db: Connection, after: float, by: float) -> None:
    """Moves what is dated later than `after`."""
    gpu_time.forget_after(db, after)
    usage_spans.redate(db, after, by)


def tidy(db: Connection, now: float) -> bool:
    """True if there may be more to do."""
    return usage_spans.roll_up(db, now) or gpu_time.forget(db, now)


def _matching(only: Only) -> list[ColumnElement[bool]]:
    given = ((name, value) for name, value in only.items() if value is not None)
    return [usage.c[name] == ("" if value == SHOWN_FOR_NONE.get(name) else value) for name, value in given]


def _sum(column: ColumnElement[Any]) -> ColumnElement[float]:
    """As a double, which is exact up to 2**53. A sum of integers can overflow, and then no query would work."""
    return func.sum(cast(column, Double))


def _named(counts: Iterable[float]) -> dict[str, int]:
    return {name: min(int(count), MOST) for name, count in zip(_OF_REQUESTS, counts, strict=True)}


def sums(
    db: Connection,
    by: Sequence[str],
    since: float | None = None,
    until: float | None = None,
    counts: Sequence[str] = COUNTS,
    **only: Unpack[Only],
) -> Sequence[Sequence[Any]]:
    """Rows of the columns `by`, and then of `counts`, in order. Those with nothing to count are left out."""

    def rows_of(piece: Piece) -> Any:
        signed = (usage.c[name] if piece.sign > 0 else (-usage.c[name]).label(name) for name in counts)
        return select(*usage.c[tuple(by)], *signed).where(piece.rows, *_matching(only))

    rows = union_all(*map(rows_of, usage_spans.pieces(since, until))).subquery()
    names, totals = [rows.c[name] for name in by], [_sum(rows.c[name]) for name in counts]
    query = select(*names, *totals).group_by(*names).having(or_(*(total != 0 for total in totals)))
    return db.execute(query.order_by(*names)).all()


def totals(
    db: Connection,
    since: float | None = None,
    until: float | None = None,
    **only: Unpack[Only],
) -> list[UsageView]:
    rows = sums(db, ("key", "account", "model"), since, until, _OF_REQUESTS, **only)
    return [
        UsageView(key=key, account=owner or None, model=model, **_named(counts))
        for key, owner, model, *counts in rows
    ]


def _steps(since: float, until: float, points: int) -> range:
    age = time.time() - since
    finest = next((span for span, kept in KEPT.items() if age <= kept), usage_spans.HOUR)
    grid = buckets.grid(since, until, points, finest)
    if grid.step <= DAY:
        return grid
    # A step of five days could be read only from the days.
    span = max(span for span in SUMS if span <= grid.step)
    step = math.ceil(grid.step / span) * span
    return range(buckets.floor(since, step), grid.stop, step)


def series(
    db: Connection, since: float, until: float | None = None, points: int = 120, **only: Unpack[Only]
) -> list[UsagePoint]:
    grid = _steps(since, time.time() if until is None else until, points)
    span = max((span for span in SUMS if grid.step % span == 0), default=MINUTE)
    found: dict[int, list[float]] = defaultdict(lambda: [0.0] * len(_OF_REQUESTS))
    for each in (NEW, span):
        query = select(usage.c.at, *(_sum(usage.c[name]) for name in _OF_REQUESTS)).group_by(usage.c.at)
        for at, *counts in db.execute(query.where(Piece(each, grid.start, grid.stop).rows, *_matching(only))):
            start = buckets.floor(at, grid.step)
            found[start] = [one + other for one, other in zip(found[start], counts, strict=True)]
    return [UsagePoint(at=at, step=grid.step, **_named(found[at])) for at in grid]
