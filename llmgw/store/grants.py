"""Who has given whom a way in. Events say so too, but only in sentences, and they expire."""

import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from sqlalchemy import Connection, insert, select

from llmgw.proto.accounts import Account, highest
from llmgw.store import identities
from llmgw.store.keys import Key
from llmgw.store.tables.theft import access_grants

Kind = Literal["key", "expiry", "token", "link", "password", "ssh_key", "role", "account", "subject"]


class Grant(NamedTuple):
    """One way in, or one right, that someone has given."""

    at: float
    author: str
    kind: Kind
    account: str | None
    detail: str
    """The digest of a key or a token, or an ssh key. For a `role`, a `subject` and an `expiry`, it has what was there
    before. For an `account`, it is the subject that can sign in again now that the account is back, if any."""


def record(db: Connection, author: str, kind: Kind, account: str | None, detail: str = "") -> None:
    grant = Grant(time.time(), author, kind, account, detail)
    db.execute(insert(access_grants).values(id=secrets.token_hex(12), **grant._asdict()))


def record_expiry(db: Connection, author: str, before: Key, expires_at: float | None) -> None:
    """If the key now lasts longer. An expired one works again by that."""
    if before.expires_at is not None and (expires_at is None or expires_at > before.expires_at):
        record(db, author, "expiry", before.account, f"{before.sha256} {before.expires_at}")


def record_subject(db: Connection, author: str, login: str) -> None:
    """Call it before the account is linked or unlinked."""
    before = identities.get(db, login)
    record(db, author, "subject", login, before.model_dump_json() if before else "")


def _gains(before: Account | None, after: Account) -> Iterator[tuple[Kind, str]]:
    if before is None or before.removed_at is not None:
        yield "account", before.sso.subject if before and before.sso else ""
    role = before.role if before and before.removed_at is None else "user"
    if highest([role, after.role]) != role:
        yield "role", role
    for key in after.ssh_keys:
        if before is None or key not in before.ssh_keys:
            yield "ssh_key", key


def record_accounts(db: Connection, author: str, changes: Iterable[tuple[Account | None, Account]]) -> None:
    """What each account has gained, from how it was to how it is. A new one was None."""
    now = time.time()
    made = (
        Grant(now, author, kind, after.login, detail)
        for before, after in changes
        for kind, detail in _gains(before, after)
    )
    if rows := [{"id": secrets.token_hex(12), **grant._asdict()} for grant in made]:
        db.execute(insert(access_grants), rows)


def made_by(db: Connection, author: str, since: float) -> list[Grant]:
    query = select(*access_grants.c[Grant._fields]).where(
        access_grants.c.author == author, access_grants.c.at >= since
    )
    return [Grant(*row) for row in db.execute(query)]
