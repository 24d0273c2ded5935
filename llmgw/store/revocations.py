"""The revocation mark: a random number that changes whenever an API key or a gateway loses a right.

Nodes keep the last one. If theirs is still that of a restored backup, the backup revives nothing that they
know of. It is not a count, since the counts of a lost store and of a restored one could meet by chance.
"""

import secrets

from sqlalchemy import Connection

from llmgw.store import counters

_NOW, _IN_BACKUP = "revocation mark", "revocation mark of the backup"


def mark(db: Connection) -> int | None:
    return counters.get(db, _NOW) or None


def change_mark(db: Connection) -> None:
    counters.put(db, _NOW, 1 + secrets.randbits(62))


def ensure_mark(db: Connection) -> None:
    if mark(db) is None:
        change_mark(db)


def keep_mark_of_backup(db: Connection) -> None:
    counters.put(db, _IN_BACKUP, counters.get(db, _NOW))


def mark_of_backup(db: Connection) -> int | None:
    """None for a backup of release 0.1.0."""
    return counters.get(db, _IN_BACKUP) or None
