"""The issuer's refresh tokens, sealed, and when each is next used. No backup or safety copy has them."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from llmgw.store.database import upsert
from llmgw.store.tables.sso import refresh_tokens


class RefreshToken(NamedTuple):
    """An account's one refresh token."""

    login: str
    sealed: str
    expires_at: float | None
    """None if the issuer has not said."""
    check_at: float


def holders(db: Connection) -> set[str]:
    return set(db.scalars(select(refresh_tokens.c.login)))


def has(db: Connection, login: str) -> bool:
    return db.scalar(select(refresh_tokens.c.login).filter_by(login=login)) is not None


def due(db: Connection, now: float) -> RefreshToken | None:
    query = select(refresh_tokens).where(refresh_tokens.c.check_at <= now).order_by(refresh_tokens.c.check_at)
    row = db.execute(query.limit(1)).first()
    return RefreshToken(*row) if row else None


def claim(db: Connection, now: float, until: float) -> RefreshToken | None:
    """Keeps other servers off the next token that is due. An issuer takes a token used twice for a stolen one."""
    if token := due(db, now):
        db.execute(update(refresh_tokens).filter_by(login=token.login).values(check_at=until))
    return token._replace(check_at=until) if token else None


def put(db: Connection, token: RefreshToken) -> None:
    values = token._asdict()
    upsert(db, refresh_tokens, {"login": values.pop("login")}, **values)


def replace(db: Connection, old: RefreshToken, new: RefreshToken | None) -> bool:
    """False, and no change, if a sign-in or an admin has replaced or removed `old` meanwhile."""
    change = update(refresh_tokens).values(**new._asdict()) if new else delete(refresh_tokens)
    return bool(db.execute(change.filter_by(login=old.login, sealed=old.sealed)).rowcount)


def remove(db: Connection, *logins: str) -> None:
    db.execute(delete(refresh_tokens).where(refresh_tokens.c.login.in_(logins)))
