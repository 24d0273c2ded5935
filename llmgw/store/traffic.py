"""Each model's traffic: totals that only rise, and the recent past at three resolutions."""

import time
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, delete, select

from llmgw.proto.traffic import NO_MODEL, Batch, ModelTraffic, TrafficPoint
from llmgw.store import buckets, bulk, clock, models
from llmgw.store.database import upsert
from llmgw.store.tables import models as model_rows
from llmgw.store.tables.traffic import model_traffic, senders

KEPT = {10: 2 * 3600.0, 60: 26 * 3600.0, 3600: 31 * 86400.0}
"""For each span, how long its rows stay. Unlike usage, a request is in a row of each."""
SENDERS_KEPT = 400 * 86400.0
"""Longer than a gateway could hold on to a batch."""
_EVER = 0
"""The span of the totals."""
_ALL = " all"
"""The sum over models, so that its chart reads no more rows than any other. No name begins with a space."""


def uncounted(db: Connection, batches: Sequence[Batch], now: float) -> list[Batch]:
    """Drops those that were counted before, and notes the rest as counted. Count them in this transaction."""
    by_sender: dict[str, dict[int, Batch]] = defaultdict(dict)
    for batch in batches:
        by_sender[batch.sender][batch.number] = batch
    fresh = []
    for sender, numbered in by_sender.items():
        counted = db.scalar(select(senders.c.counted).filter_by(id=sender)) or 0
        fresh += [batch for number, batch in numbered.items() if number > counted]
        upsert(db, senders, {"id": sender}, counted=max(counted, *numbered), at=now)
    return fresh


def add(db: Connection, batches: Sequence[Batch], now: float) -> None:
    parts: dict[tuple[int, str, int], list[ModelTraffic]] = defaultdict(list)
    for batch in batches:
        spans = [span for span, kept in KEPT.items() if batch.at >= now - kept]
        for model, traffic in batch.models.items():
            parts[_EVER, model, 0].append(traffic)
            for span in spans:
                parts[span, model, buckets.floor(batch.at, span)].append(traffic)
                parts[span, _ALL, buckets.floor(batch.at, span)].append(traffic)
    if not parts:
        return
    row, names, stored = model_traffic.c, {model for _, model, _ in parts}, {}
    for span in {span for span, _, _ in parts}:
        times = [at for each, _, at in parts if each == span]
        query = select(row.model, row.at, row.traffic).filter_by(span=span)
        for model, at, sums in db.execute(
            query.where(row.model.in_(names), row.at.between(min(times), max(times)))
        ):
            stored[span, model, at] = sums
    rows = []
    for (span, model, at), added in parts.items():
        total = ModelTraffic.model_validate(stored.get((span, model, at), {})).plus(*added)
        rows.append({"span": span, "model": model, "at": at, "traffic": total.model_dump()})
    bulk.put(db, model_traffic, rows)


def totals(db: Connection) -> dict[str, ModelTraffic]:
    shown = models.names(db) | {NO_MODEL}
    rows = db.execute(select(model_traffic.c.model, model_traffic.c.traffic).filter_by(span=_EVER))
    return {model: ModelTraffic.model_validate(traffic) for model, traffic in rows if model in shown}


def series(
    db: Connection, model: str | None, since: float, until: float | None = None, points: int = 120
) -> list[TrafficPoint]:
    now = time.time()
    finest = next((span for span, kept in KEPT.items() if now - since <= kept), max(KEPT))
    grid = buckets.grid(since, now if until is None else until, points, finest)
    span = max(span for span in KEPT if grid.step % span == 0)
    query = select(model_traffic.c.at, model_traffic.c.traffic).filter_by(
        span=span, model=_ALL if model is None else model
    )
    parts: dict[int, list[ModelTraffic]] = {at: [] for at in grid}
    for at, traffic in db.execute(query.where(model_traffic.c.at.between(grid.start, grid.stop - 1))):
        parts[buckets.floor(at, grid.step)].append(ModelTraffic.model_validate(traffic))
    return [
        TrafficPoint(at=at, step=grid.step, **dict(ModelTraffic().plus(*each))) for at, each in parts.items()
    ]


def forget(db: Connection, now: float) -> None:
    row = model_traffic.c
    for span, kept in KEPT.items():
        # With an hour to spare, for a chart's first step, which starts before the time that was asked for.
        db.execute(
            delete(model_traffic).where(row.span == span, row.at < int(clock.before(db, kept, now)) - 3600)
        )
    gone = row.model.not_in(select(model_rows.c.name)) & (row.model != NO_MODEL)
    db.execute(delete(model_traffic).where(row.span == _EVER, gone))
    db.execute(delete(senders).where(senders.c.at < clock.before(db, SENDERS_KEPT, now)))
