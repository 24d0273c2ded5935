"""Usage by account, key and model, in buckets that widen with age. Each request is in exactly one row."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from sqlalchemy import Connection, Double, cast, delete, func, select, update

from llmgw.proto.traffic import MOST, Batch, UsagePoint, UsageView
from llmgw.store import buckets, clock, keys
from llmgw.store.tables.traffic import usage

KEPT = {1: 900.0, 60: 2 * 86400.0, 900: 100 * 86400.0, 3600: math.inf}
"""For each span, how long its rows stay before they are merged into the next."""
UNKNOWN_KEY = "(unknown)"
"""A key that the store does not have, as after a restore from an older backup."""
ROLLED_AT_ONCE = 20_000

_COUNTS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
_NOTHING = (0,) * len(_COUNTS)
# As doubles, which are exact up to 2**53. A sum of integers can overflow, and then no query would work.
_SUMS = [func.sum(cast(usage.c[name], Double)) for name in _COUNTS]


class _Place(NamedTuple):
    """Names one row of usage within a span."""

    at: int
    account: str
    key: str
    model: str


_PLACE = [usage.c[name] for name in _Place._fields]


def _plus(one: Sequence[int], other: Sequence[int]) -> list[int]:
    return [min(a + b, MOST) for a, b in zip(one, other, strict=True)]


def _named(counts: Iterable[float]) -> dict[str, int]:
    return dict(zip(_COUNTS, map(int, counts), strict=True))


def _add(db: Connection, span: int, entries: Iterable[tuple[_Place, Sequence[int]]]) -> None:
    sums: dict[_Place, Sequence[int]] = defaultdict(lambda: _NOTHING)
    for place, counts in entries:
        sums[place] = _plus(sums[place], counts)
    if not sums:
        return
    query = select(*_PLACE, *usage.c[_COUNTS]).filter_by(span=span)
    rows = db.execute(query.where(usage.c.at.between(min(sums).at, max(sums).at)))
    stored = {(span, *row[:4]): row[4:] for row in rows}
    totalled = {(span, *p): _named(_plus(stored.get((span, *p), _NOTHING), c)) for p, c in sums.items()}
    buckets.write(db, usage, totalled, stored)


def add(db: Connection, batches: Sequence[Batch]) -> None:
    owners = keys.owners(db, {use.key for batch in batches for use in batch.usage})
    entries = []
    for batch in batches:
        for use in batch.usage:
            account, name, _ = owners.get(use.key, keys.Owner(None, UNKNOWN_KEY))
            place = _Place(int(batch.at), account or "", name, use.model)
            entries.append(
                (place, (use.requests, use.prompt_tokens, use.completion_tokens, use.cached_tokens))
            )
    _add(db, 1, entries)


def rename_account(db: Connection, account: str, new_name: str) -> None:
    db.execute(update(usage).filter_by(account=account).values(account=new_name))


def redate(db: Connection, after: float, by: float) -> None:
    """Moves what is dated later than `after`."""
    for span in KEPT:
        late = [usage.c.span == span, usage.c.at > after]
        rows = db.execute(select(*_PLACE, *usage.c[_COUNTS]).where(*late)).all()
        db.execute(delete(usage).where(*late))
        _add(db, span, ((_Place(buckets.floor(row[0] + by, span), *row[1:4]), row[4:]) for row in rows))


def roll_up(db: Connection, now: float) -> bool:
    """Does a bounded part, since other writers wait meanwhile. True if there may be more."""
    for span, wider in pairwise(KEPT):
        due = [usage.c.span == span, usage.c.at < buckets.floor(clock.before(db, KEPT[span], now), wider)]
        last = db.scalar(select(usage.c.at).where(*due).order_by(usage.c.at).offset(ROLLED_AT_ONCE).limit(1))
        if last is not None:
            due.append(usage.c.at <= last)
        if rows := db.execute(select(*_PLACE, *usage.c[_COUNTS]).where(*due)).all():
            _add(db, wider, ((_Place(buckets.floor(row[0], wider), *row[1:4]), row[4:]) for row in rows))
            db.execute(delete(usage).where(*due))
        if last is not None:
            return True
    return False


def _matching(since: float | None, until: float | None, **equal: str | None) -> list[Any]:
    """A bucket belongs to the period in which it starts, so periods that meet count nothing twice."""
    # Naming the spans lets the primary key serve as the index.
    found = [usage.c.span.in_(KEPT), *(usage.c[name] == v for name, v in equal.items() if v is not None)]
    if since is not None:
        found.append(usage.c.at >= int(since))
    if until is not None:
        found.append(usage.c.at < int(until))
    return found


def totals(
    db: Connection, since: float | None = None, until: float | None = None, account: str | None = None
) -> list[UsageView]:
    by = (usage.c.key, usage.c.account, usage.c.model)
    rows = db.execute(select(*by, *_SUMS).where(*_matching(since, until, account=account)).group_by(*by))
    return [
        UsageView(key=key, account=owner or None, model=model, **_named(counts))
        for key, owner, model, *counts in sorted(map(tuple, rows))
    ]


def series(
    db: Connection,
    since: float,
    until: float | None = None,
    points: int = 120,
    account: str | None = None,
    key: str | None = None,
    model: str | None = None,
) -> list[UsagePoint]:
    now = time.time()
    span = next(span for span, kept in KEPT.items() if now - since <= kept)
    grid = buckets.grid(since, now if until is None else until, points, span)
    sums: dict[int, Sequence[int]] = dict.fromkeys(grid, _NOTHING)
    wanted = _matching(grid.start, grid.stop, account=account, key=key, model=model)
    for at, *counts in db.execute(select(usage.c.at, *_SUMS).where(*wanted).group_by(usage.c.at)):
        start = buckets.floor(at, grid.step)
        sums[start] = _plus(sums[start], counts)
    return [UsagePoint(at=at, step=grid.step, **_named(counts)) for at, counts in sums.items()]
