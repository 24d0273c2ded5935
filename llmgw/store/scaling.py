"""The size that load has given each model with a range."""

from sqlalchemy import Connection, select, update

from llmgw.proto.traffic import Peak, Trend
from llmgw.store import routes, wakeups
from llmgw.store.database import upsert
from llmgw.store.tables import models
from llmgw.store.tables.traffic import scaling
from llmgw.store.wakeups import Changed


def trends(db: Connection) -> dict[str, Trend | None]:
    """An entry for each model that scales on load."""
    rows = db.execute(select(scaling.c.model, scaling.c.trend))
    return {model: trend and Trend.model_validate(trend) for model, trend in rows}


def set_trend(db: Connection, model: str, trend: Trend | None) -> None:
    db.execute(update(scaling).filter_by(model=model).values(trend=trend and trend.model_dump()))


def peaks(db: Connection) -> dict[str, list[Peak]]:
    rows = db.execute(select(scaling.c.model, scaling.c.peaks))
    return {model: [Peak(**each) for each in stored or ()] for model, stored in rows}


def set_peaks(db: Connection, model: str, new: list[Peak], *, higher: bool) -> None:
    db.execute(update(scaling).filter_by(model=model).values(peaks=[each.model_dump() for each in new]))
    if higher:
        wakeups.notify(db, Changed.PEAK, model)


def resize(db: Connection, model: str, replicas: int) -> None:
    upsert(db, scaling, {"model": model}, replicas=replicas, trend=None)
    db.execute(update(models).filter_by(name=model).values(placement=None))
    wakeups.notify(db, Changed.MODEL, model)
    routes.changed(db)
