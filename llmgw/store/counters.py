"""Whole numbers that are kept by name."""

from sqlalchemy import Connection, bindparam, select

from llmgw.store.database import upsert
from llmgw.store.tables import counters

_READ = select(counters.c.value).where(counters.c.name == bindparam("which"))


def get(db: Connection, name: str) -> int:
    """Zero for one that was never written."""
    return db.scalar(_READ, {"which": name}) or 0


def put(db: Connection, name: str, value: int) -> None:
    upsert(db, counters, {"name": name}, value=value)


def add(db: Connection, name: str, amount: int = 1) -> int:
    """Gives the new value."""
    value = get(db, name) + amount
    put(db, name, value)
    return value


def with_prefix(db: Connection, prefix: str) -> dict[str, int]:
    """By the rest of their names."""
    rows = db.execute(select(counters).where(counters.c.name.startswith(prefix)))
    return {row.name.removeprefix(prefix): row.value for row in rows}
