"""The endpoints that gateways get no answer from."""

from collections.abc import Mapping

from sqlalchemy import Connection, select, update

from llmgw.store.demand import SILENT_AFTER
from llmgw.store.tables.traffic import demand


def put(db: Connection, sender: str, down: Mapping[str, Mapping[str, str]]) -> None:
    """Call it after `demand.put`, which makes the sender's row."""
    db.execute(update(demand).filter_by(sender=sender).values(endpoints_down=down))


def down(db: Connection) -> dict[str, dict[str, str]]:
    """Why, by model and by URL. While all gateways are silent, their last word stands."""
    rows = db.execute(select(demand.c.heard_at, demand.c.endpoints_down)).all()
    latest = max((row.heard_at for row in rows), default=0.0)
    found: dict[str, dict[str, str]] = {}
    for row in rows:
        if latest - row.heard_at <= SILENT_AFTER:
            for model, reasons in (row.endpoints_down or {}).items():
                found.setdefault(model, {}).update(reasons)
    return found
