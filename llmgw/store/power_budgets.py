"""Power budgets. A removed one keeps its row, so that an unchanged `server.yaml` does not bring it back."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from llmgw.store import wakeups
from llmgw.store.database import upsert
from llmgw.store.tables.power import power_budgets
from llmgw.store.wakeups import Changed


def stored(db: Connection) -> dict[str, float | None]:
    """By domain, in watts. None for one that was removed."""
    return {row.domain: row.watts for row in db.execute(select(power_budgets))}


def in_force(db: Connection, in_file: Mapping[str, float]) -> dict[str, float]:
    """`in_file` has those of `server.yaml`, which count only until they have been copied here."""
    return {domain: watts for domain, watts in sorted({**in_file, **stored(db)}.items()) if watts is not None}


def last_copied(db: Connection) -> dict[str, float]:
    """What `server.yaml` said at a server's last start, by domain."""
    rows = db.execute(select(power_budgets).where(power_budgets.c.from_file.is_not(None)))
    return {row.domain: row.from_file for row in rows}


def forget_copy(db: Connection, domain: str) -> None:
    upsert(db, power_budgets, {"domain": domain}, from_file=None)


def put(db: Connection, domain: str, watts: float | None, *, from_file: bool = False) -> None:
    values = {"watts": watts, "from_file": watts} if from_file else {"watts": watts}
    upsert(db, power_budgets, {"domain": domain}, **values)
    wakeups.notify(db, Changed.POWER_BUDGETS)
