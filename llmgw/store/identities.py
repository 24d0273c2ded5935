"""Accounts' subjects at an issuer. A removed account keeps its row, so that its holder cannot sign in as a new one."""

import time
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, delete, exists, select, update

from llmgw.proto.sso import Identity
from llmgw.store import keys, refresh_tokens, revocations, wakeups
from llmgw.store.database import find, find_one, upsert
from llmgw.store.tables.access import accounts, personal_tokens
from llmgw.store.tables.sso import identities
from llmgw.store.tables.traffic import api_keys
from llmgw.store.wakeups import Changed

_CURRENT = identities.join(
    accounts, (accounts.c.login == identities.c.login) & accounts.c.removed_at.is_(None)
)


class Reminder(NamedTuple):
    """Someone who is about to lose what they use, and has not been told."""

    login: str
    email: str
    ends_at: float
    remind_at: float


def get(db: Connection, login: str) -> Identity | None:
    return find_one(db, Identity, select(identities).filter_by(login=login))


def of_subject(db: Connection, issuers: Collection[str], subject: str) -> Identity | None:
    """At the first of the issuers that has one."""
    found = (
        find_one(db, Identity, select(identities).filter_by(issuer=url, subject=subject)) for url in issuers
    )
    return next(filter(None, found), None)


def by_login(db: Connection, logins: Collection[str] | None = None) -> dict[str, Identity]:
    query = select(identities) if logins is None else select(identities).where(identities.c.login.in_(logins))
    return {each.login: each for each in find(db, Identity, query)}


def unsuspended(db: Connection) -> list[Identity]:
    """Of the accounts that are not removed."""
    return find(
        db, Identity, select(identities).select_from(_CURRENT).where(identities.c.state != "suspended")
    )


def refused(db: Connection) -> list[Identity]:
    return find(db, Identity, select(identities).select_from(_CURRENT).where(identities.c.state == "refused"))


def of_other_issuers(db: Connection, issuers: Collection[str]) -> list[str]:
    """The logins of those that are neither removed nor suspended."""
    query = select(identities.c.login).select_from(_CURRENT).where(identities.c.state != "suspended")
    return sorted(db.scalars(query.where(identities.c.issuer.not_in(issuers))))


def put(db: Connection, identity: Identity) -> None:
    before, values = get(db, identity.login), identity.model_dump(exclude={"login"})
    if before is None or before.state != identity.state:
        values |= {"reminded": False, "remind_at": 0}
    upsert(db, identities, {"login": identity.login}, **values)
    if _rights(before) != _rights(identity):
        _rights_changed(db, identity.login)


def remove(db: Connection, login: str) -> None:
    db.execute(delete(identities).filter_by(login=login))
    refresh_tokens.remove(db, login)
    _rights_changed(db, login)


def _rights(identity: Identity | None) -> tuple[bool, bool]:
    """Whether the account's keys work, and whether it may have a Linux user."""
    return (identity.state != "suspended", identity.linux_user) if identity else (True, True)


def _rights_changed(db: Connection, login: str) -> None:
    keys.send_again(db, login)
    revocations.change_mark(db)
    wakeups.notify(db, Changed.ACCOUNTS)


def rename(db: Connection, login: str, former: str) -> None:
    db.execute(update(identities).filter_by(login=login).values(login=former))


def to_remind(db: Connection) -> list[Reminder]:
    """Those who have an API key, a personal token or an ssh key. Any other loses nothing by a suspension."""
    now, own = time.time(), identities.c
    has_key = exists().where(
        api_keys.c.account == own.login,
        api_keys.c.revoked_at.is_(None),
        api_keys.c.expires_at.is_(None) | (api_keys.c.expires_at > now),
    )
    has_token = exists().where(personal_tokens.c.login == own.login, personal_tokens.c.expires_at > now)
    query = select(
        identities, accounts.c.email, accounts.c.ssh_keys, (has_key | has_token).label("has_secret")
    )
    query = query.select_from(_CURRENT).where(own.state.in_(("ending", "refused")), ~own.reminded)
    return [
        Reminder(row.login, row.email, row.ends_at, row.remind_at)
        for row in db.execute(query.order_by(own.ends_at, own.login))
        if row.has_secret or row.ssh_keys
    ]


def claim_reminder(db: Connection, reminder: Reminder, retry_at: float) -> bool:
    """False if another server has claimed it."""
    mine = update(identities).filter_by(login=reminder.login, remind_at=reminder.remind_at)
    return bool(db.execute(mine.values(remind_at=retry_at)).rowcount)


def note_reminded(db: Connection, login: str) -> None:
    db.execute(update(identities).filter_by(login=login).values(reminded=True))
