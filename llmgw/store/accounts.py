"""Accounts. A removed one keeps its row, so that its uid, and with it its files, never passes to another."""

import time
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Select, bindparam, func, insert, select, update

from llmgw.proto.accounts import Account
from llmgw.proto.slurm_node import UnixUser
from llmgw.store import groups, identities, keys, wakeups
from llmgw.store.database import upsert
from llmgw.store.tables.access import accounts
from llmgw.store.tables.groups import memberships
from llmgw.store.wakeups import Changed

_KEPT_APART = ("has_password", "groups", "sso")


def _find(db: Connection, query: Select[Any]) -> list[Account]:
    rows = db.execute(query).mappings().all()
    # A statement takes only so many parameters.
    logins = [row["login"] for row in rows] if len(rows) < 500 else None
    names, linked = groups.names_by_login(db, logins), identities.by_login(db, logins)
    return [
        Account.model_validate(
            {
                **row,
                "has_password": row["password_hash"] is not None,
                "groups": names.get(row["login"], []),
                "sso": linked.get(row["login"]),
            }
        )
        for row in rows
    ]


def every(db: Connection) -> list[Account]:
    return _find(db, select(accounts).order_by(accounts.c.login))


def current(db: Connection) -> list[Account]:
    return [account for account in every(db) if account.removed_at is None]


def get(db: Connection, login: str) -> Account | None:
    """Removed or not."""
    return next(iter(_find(db, select(accounts).filter_by(login=login))), None)


def current_with_logins(db: Connection, logins: Collection[str]) -> list[Account]:
    return _find(db, select(accounts).filter_by(removed_at=None).where(accounts.c.login.in_(logins)))


def with_uid(db: Connection, uid: int) -> Account | None:
    """Removed or not."""
    return next(iter(_find(db, select(accounts).filter_by(uid=uid))), None)


def current_with_uids(db: Connection, uids: Collection[int]) -> list[Account]:
    if not uids:
        return []
    query = (
        select(accounts).filter_by(removed_at=None).where(accounts.c.uid.in_(uids)).order_by(accounts.c.uid)
    )
    return _find(db, query)


def next_uid(db: Connection, first: int, last: int) -> int | None:
    """The one after the highest in the range. Gaps come last, since a site may have left them on purpose."""
    within = accounts.c.uid.between(first, last)
    highest: int | None = db.scalar(select(func.max(accounts.c.uid)).where(within))
    if highest != last:
        return first if highest is None else highest + 1
    taken = set(db.scalars(select(accounts.c.uid).where(within)))
    return next((uid for uid in range(first, last) if uid not in taken), None)


def put(db: Connection, account: Account) -> None:
    """All but its password, its groups and its subject."""
    values = account.model_dump(exclude={"login", *_KEPT_APART})
    if values["budget"] != db.scalar(select(accounts.c.budget).filter_by(login=account.login)):
        keys.send_again(db, account.login)
    upsert(db, accounts, {"login": account.login}, **values)
    wakeups.notify(db, Changed.ACCOUNTS)


def change_many(db: Connection, changes: list[tuple[Account, Account]]) -> None:
    """Each is an account as it is stored, and as it is to be. It leaves out what `put` does."""
    rows = [{"whose": new.login, **new.model_dump(exclude={"login", *_KEPT_APART})} for _, new in changes]
    db.execute(update(accounts).where(accounts.c.login == bindparam("whose")), rows)
    if logins := [new.login for old, new in changes if new.budget != old.budget]:
        keys.send_again(db, *logins)
    wakeups.notify(db, Changed.ACCOUNTS)


def remove(db: Connection, *logins: str) -> None:
    gone = {"removed_at": time.time(), "ssh_keys": [], "password_hash": None, "budget": None}
    db.execute(update(accounts).where(accounts.c.login.in_(logins)).values(gone))
    groups.assign(db, dict.fromkeys(logins, ()))
    wakeups.notify(db, Changed.ACCOUNTS)


def add_many(db: Connection, new: list[Account]) -> None:
    """With their groups. No account has had their logins, so there are no keys to follow."""
    columns = {"login", "uid", "name", "email", "role", "ssh_keys", "budget", "created_at"}
    db.execute(insert(accounts), [account.model_dump(include=columns) for account in new])
    if rows := [{"login": account.login, "group": name} for account in new for name in account.groups]:
        db.execute(insert(memberships), rows)
    wakeups.notify(db, Changed.ACCOUNTS)


def name_former_holder(db: Connection, login: str) -> str:
    """A new name for whoever last had the login, such as `ana~1`. No login can hold a `~`."""
    counted = update(accounts).filter_by(login=login).values(former_holders=accounts.c.former_holders + 1)
    return f"{login}~{db.scalar(counted.returning(accounts.c.former_holders))}"


def password_hash(db: Connection, login: str) -> str | None:
    found: str | None = db.scalar(select(accounts.c.password_hash).filter_by(login=login, removed_at=None))
    return found


def set_password_hash(db: Connection, login: str, hashed: str | None) -> None:
    db.execute(update(accounts).filter_by(login=login).values(password_hash=hashed))


def unix_users(db: Connection) -> list[UnixUser]:
    linked, users = identities.by_login(db, None), []
    query = select(*accounts.c["login", "uid", "name", "ssh_keys", "removed_at"]).order_by(accounts.c.login)
    for login, uid, name, ssh_keys, removed_at in db.execute(query).all():
        sso = linked.get(login)
        if sso is None or sso.linux_user:
            locked = removed_at is not None or (sso is not None and sso.state == "suspended")
            users.append(UnixUser(login=login, uid=uid, name=name, ssh_keys=ssh_keys, locked=locked))
    return users
