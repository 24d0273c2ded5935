"""One-time links, browser sessions and servers' invitations. Of what their holders show, only digests are stored."""

import time
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.security import tokens
from llmgw.store.tables.access import sign_ins

Kind = Literal["link", "session", "invitation"]


@dataclass(frozen=True)
class SignIn:
    """A one-time link, a browser session or an invitation, as it is stored."""

    sha256: str
    kind: Kind
    login: str
    token: str | None
    """The digest of the personal token that it came from, and that it does not outlive. Or an invitation's key."""
    used_at: float
    expires_at: float


def forget_expired(db: Connection) -> None:
    db.execute(delete(sign_ins).where(sign_ins.c.expires_at < time.time()))


def add(db: Connection, kind: Kind, login: str, expires_at: float, token: str | None = None) -> str:
    secret = tokens.new_token()
    row = {"kind": kind, "login": login, "token": token, "used_at": time.time(), "expires_at": expires_at}
    db.execute(insert(sign_ins).values(sha256=tokens.digest(secret), **row))
    return secret


def find(db: Connection, kind: Kind, secret: str) -> SignIn | None:
    query = select(sign_ins).filter_by(sha256=tokens.digest(secret), kind=kind)
    row = db.execute(query.where(sign_ins.c.expires_at > time.time())).mappings().first()
    return SignIn(**row) if row else None


def touch(db: Connection, sha256: str) -> None:
    db.execute(update(sign_ins).filter_by(sha256=sha256).values(used_at=time.time()))


def claim(db: Connection, sha256: str, login: str) -> None:
    db.execute(update(sign_ins).filter_by(sha256=sha256).values(login=login))


def remove(db: Connection, sha256: str) -> None:
    db.execute(delete(sign_ins).filter_by(sha256=sha256))


def end_all_of(db: Connection, *logins: str) -> None:
    db.execute(delete(sign_ins).where(sign_ins.c.login.in_(logins)))


def end_all(db: Connection, login: str, but: str | None = None) -> int:
    """Links too. Gives the number of sessions that had not expired."""
    theirs = delete(sign_ins).filter_by(login=login).where(sign_ins.c.sha256 != (but or ""))
    ended = db.execute(theirs.returning(sign_ins.c.kind, sign_ins.c.expires_at)).all()
    return sum(kind == "session" and expires_at > time.time() for kind, expires_at in ended)
