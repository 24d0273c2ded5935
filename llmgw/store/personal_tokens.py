"""Personal tokens. Only digests are stored, and a revoked token's row is deleted."""

import time

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.proto.accounts import TokenView
from llmgw.store.database import find, find_one
from llmgw.store.tables.access import personal_tokens


def add(db: Connection, sha256: str, view: TokenView) -> None:
    db.execute(insert(personal_tokens).values(sha256=sha256, **view.model_dump()))


def listing(db: Connection, login: str | None = None) -> list[TokenView]:
    """Expired ones too, so that their owner can see why a script has stopped working."""
    query = select(personal_tokens).order_by(personal_tokens.c.login, personal_tokens.c.name)
    return find(db, TokenView, query if login is None else query.filter_by(login=login))


def matching(db: Connection, sha256: str | None, prefix: str | None) -> list[TokenView]:
    query = select(personal_tokens).filter_by(**{"sha256": sha256} if sha256 else {"prefix": prefix})
    return find(db, TokenView, query)


def valid(db: Connection, sha256: str) -> TokenView | None:
    query = select(personal_tokens).filter_by(sha256=sha256).where(personal_tokens.c.expires_at > time.time())
    return find_one(db, TokenView, query)


def touch(db: Connection, sha256: str) -> None:
    db.execute(update(personal_tokens).filter_by(sha256=sha256).values(used_at=time.time()))


def remove(db: Connection, login: str, name: str) -> None:
    db.execute(delete(personal_tokens).filter_by(login=login, name=name))


def remove_all(db: Connection, *logins: str) -> None:
    db.execute(delete(personal_tokens).where(personal_tokens.c.login.in_(logins)))
