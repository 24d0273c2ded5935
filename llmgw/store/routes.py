"""Counters that tell a server which part of the gateways' table has changed."""

from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from llmgw.store.tables import counters

_READ = select(counters.c.name, counters.c.value).where(counters.c.name.in_(("routes", "keys")))
_RAISE = {
    name: update(counters).filter_by(name=name).values(value=counters.c.value + 1)
    for name in ("routes", "keys")
}


class Revisions(NamedTuple):
    """Counts the changes to the routes and to the keys."""

    routes: int = 0
    keys: int = 0


def revisions(db: Connection) -> Revisions:
    return Revisions(**{row.name: row.value for row in db.execute(_READ)})


def revision(db: Connection) -> int:
    """Of the whole table."""
    return sum(revisions(db))


def _raise(db: Connection, name: str) -> None:
    if not db.execute(_RAISE[name]).rowcount:
        db.execute(insert(counters).values(name=name, value=1))


def changed(db: Connection) -> None:
    _raise(db, "routes")


def key_changed(db: Connection) -> int:
    """Gives the revision to store in that key's row, by which servers find it."""
    _raise(db, "keys")
    return revisions(db).keys
