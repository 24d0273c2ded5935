"""The tokens that each group, account and key has spent today and this month, at each gateway.

A row has two counts of the same tokens, and the higher one holds. `summed` adds up the gateway's batches of usage,
for payers with no budget too, since they may get one. `told` is the gateway's own running count, which arrives
sooner, and makes good what a restore from a backup has lost.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, select

from llmgw.proto.budgets import PERIODS, GatewayCounts, Payers, period_name
from llmgw.proto.traffic import MOST, Batch
from llmgw.store import bulk, clock, counters, keys
from llmgw.store.database import upsert
from llmgw.store.tables.spending import spending, spending_sources

KEPT = 3600.0
"""How long a period stays after its end, and a gateway keeps its share after it was last heard."""

_Place = tuple[str, str, str]
"""A period, a payer and a source."""
_NOTHING = {"summed": 0, "told": 0, "held": 0, "told_at": 0.0}
_REVISION = "spending"


class Part(NamedTuple):
    """What one payer has spent at one gateway in one period."""

    period: str
    payer: str
    source: str
    spent: int
    held: int
    told_at: float


def revision(db: Connection) -> int:
    return counters.get(db, _REVISION)


def _stored(db: Connection, places: Collection[_Place]) -> dict[_Place, dict[str, Any]]:
    found = {}
    query = select(spending.c.period, spending.c.payer, spending.c.source, *spending.c[tuple(_NOTHING)])
    query = query.where(spending.c.period.in_({period for period, _, _ in places}))
    for payers in bulk.parts({payer for _, payer, _ in places}):
        for period, payer, source, *values in db.execute(query.where(spending.c.payer.in_(payers))):
            found[period, payer, source] = dict(zip(_NOTHING, values, strict=True))
    return found


def _save(db: Connection, rows: dict[_Place, dict[str, Any]]) -> None:
    whole = [
        {"period": period, "payer": payer, "source": source, **values}
        for (period, payer, source), values in rows.items()
    ]
    bulk.put(db, spending, whole)


def add(db: Connection, batches: Sequence[Batch]) -> None:
    """Each batch must come only once."""
    owners = keys.owners(db, {use.key for batch in batches for use in batch.usage})
    added = Counter[_Place]()
    for batch in batches:
        periods = [period_name(period, batch.at) for period in PERIODS]
        for use in batch.usage:
            if (owner := owners.get(use.key)) is None:
                continue
            payers = Payers.of(owner.name, owner.account, owner.former_holders, owner.group_of(use))
            for payer in filter(None, payers):
                for period in periods:
                    added[period, payer, batch.source] += use.prompt_tokens + use.completion_tokens
    if not added:
        return
    stored, raised, rows = _stored(db, added), counters.add(db, _REVISION), {}
    for place, tokens in added.items():
        summed = stored.get(place, _NOTHING)["summed"] + tokens
        rows[place] = stored.get(place, _NOTHING) | {"summed": min(summed, MOST), "revision": raised}
    _save(db, rows)


def hear(db: Connection, told: GatewayCounts, now: float) -> None:
    is_new = db.scalar(select(spending_sources.c.source).filter_by(source=told.source)) is None
    upsert(db, spending_sources, {"source": told.source}, heard_at=now)
    if not (told.counts or is_new):
        return
    counts = {(count.period, count.payer, told.source): count for count in told.counts}
    stored, raised, rows = _stored(db, counts), counters.add(db, _REVISION), {}
    for place, count in counts.items():
        row = stored.get(place, _NOTHING)
        highest = max(row["told"], count.spent)
        rows[place] = row | {"told": highest, "held": count.held, "told_at": now, "revision": raised}
    _save(db, rows)


def gateways(db: Connection) -> int:
    return db.scalar(select(func.count()).select_from(spending_sources)) or 0


def changed_after(db: Connection, after: int) -> list[Part]:
    rows = db.execute(select(spending).where(spending.c.revision > after))
    return [Part(r.period, r.payer, r.source, max(r.summed, r.told), r.held, r.told_at) for r in rows]


def totals(db: Connection, period: str, payers: Collection[str]) -> dict[str, int]:
    """Over all gateways. A payer that has spent nothing is at zero."""
    found: dict[str, int] = defaultdict(int)
    query = select(spending.c.payer, spending.c.summed, spending.c.told).filter_by(period=period)
    for some in bulk.parts(payers):
        for payer, summed, told in db.execute(query.where(spending.c.payer.in_(some))):
            found[payer] += max(summed, told)
    return found


def _over_at(moment: float) -> list[ColumnElement[bool]]:
    """Two ranges of the primary key: earlier months with their days, and this month's earlier days."""
    period, month, day = spending.c.period, period_name("month", moment), period_name("day", moment)
    return [period < month, (period > month) & (period < day)]


def forget(db: Connection, now: float) -> None:
    long_ago = clock.before(db, KEPT, now)
    for over in _over_at(long_ago):
        db.execute(delete(spending).where(over))
    if db.execute(delete(spending_sources).where(spending_sources.c.heard_at < long_ago)).rowcount:
        counters.add(db, _REVISION)
