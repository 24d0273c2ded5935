"""How many operations of each kind have ever failed. Operations are forgotten, so they cannot be counted."""

from sqlalchemy import Connection

from llmgw.store import counters

_PREFIX = "failures/"


def add(db: Connection, kind: str) -> None:
    counters.add(db, _PREFIX + kind)


def by_kind(db: Connection) -> dict[str, int]:
    return counters.with_prefix(db, _PREFIX)
