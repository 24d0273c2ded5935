"""Names for people that outlast their logins.

A login's present holder is named as they will be once it has passed on: the second `ana` is `ana~2`. What is kept
outside the store, and cannot be renamed in the transaction that passes the login on, then needs no renaming.
"""

from collections.abc import Collection

from sqlalchemy import Connection, select

from llmgw.store.tables.access import accounts


def _present(db: Connection, logins: Collection[str]) -> dict[str, str]:
    query = select(accounts.c.login, accounts.c.former_holders).where(accounts.c.login.in_(logins))
    former = {login: count for login, count in db.execute(query)}  # noqa: C416
    return {login: f"{login}~{former.get(login, 0) + 1}" for login in logins}


def of_accounts(db: Connection, names: Collection[str]) -> dict[str, str]:
    """A former holder's name, such as `ana~1`, stays as it is."""
    return {name: name for name in names} | _present(db, {name for name in names if "~" not in name})


def as_accounts(db: Connection, holders: Collection[str]) -> dict[str, str]:
    """The reverse."""
    present = _present(db, {holder.partition("~")[0] for holder in holders})
    logins = {holder: login for login, holder in present.items()}
    return {holder: logins.get(holder, holder) for holder in holders}
