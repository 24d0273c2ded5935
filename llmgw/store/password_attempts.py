"""Tries at a password that failed, or are still being checked.

The login is stored as a digest, because people type their password into that field.
"""

import time
import uuid

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.security.tokens import digest
from llmgw.store.tables.access import password_attempts as attempts


def add(db: Connection, login: str, address: str | None) -> str:
    id = uuid.uuid4().hex
    db.execute(insert(attempts).values(id=id, login_sha256=digest(login), address=address, at=time.time()))
    return id


def remove(db: Connection, id: str) -> None:
    db.execute(delete(attempts).filter_by(id=id))


def _times(db: Connection, since: float, **subject: str) -> list[float]:
    query = select(attempts.c.at).filter_by(**subject).where(attempts.c.at > since)
    return list(db.scalars(query.order_by(attempts.c.at)))


def for_login(db: Connection, login: str, since: float) -> list[float]:
    return _times(db, since, login_sha256=digest(login))


def from_address(db: Connection, address: str, since: float) -> list[float]:
    return _times(db, since, address=address)


def clear_login(db: Connection, login: str) -> None:
    """They still count against their addresses."""
    db.execute(update(attempts).filter_by(login_sha256=digest(login)).values(login_sha256=None))


def forget(db: Connection, before: float) -> None:
    db.execute(delete(attempts).where(attempts.c.at <= before))
