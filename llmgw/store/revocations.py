"""The revocation mark: a random number that changes whenever an API key or a gateway loses a right.

Nodes keep the last one. If theirs is still that of a restored backup, the backup revives nothing that they
know of. It is not a count, since the counts of a lost store and of a restored one could meet by chance.
"""

import secrets

from sqlalchemy import Connection, select

from llmgw.store.database import upsert
from llmgw.store.tables import counters

_NOW, _IN_BACKUP = "revocation mark", "revocation mark of the backup"
_READ = {name: select(counters.c.value).filter_by(name=name) for name in (_NOW, _IN_BACKUP)}


def mark(db: Connection) -> int | None:
    found: int | None = db.scalar(_READ[_NOW])
    return found


def change_mark(db: Connection) -> None:
    upsert(db, counters, {"name": _NOW}, value=1 + secrets.randbits(62))


def ensure_mark(db: Connection) -> None:
    if mark(db) is None:
        change_mark(db)


def keep_mark_of_backup(db: Connection) -> None:
    upsert(db, counters, {"name": _IN_BACKUP}, value=mark(db) or 0)


def mark_of_backup(db: Connection) -> int | None:
    """None for a backup of release 0.1.0."""
    return db.scalar(_READ[_IN_BACKUP]) or None
