"""Checking and setting passwords. The limits on guessing are kept in the store, so all servers share them."""

import math
import time

from sqlalchemy import Connection

from llmgw.control.access.accounts import existing
from llmgw.proto.accounts import Account, Caller
from llmgw.security import passwords
from llmgw.store import accounts, events, grants, password_attempts, sign_ins
from llmgw.store.database import Store
from llmgw.store.decisions import Change
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import Forbidden, Refused, Unavailable
from llmgw.util.readable import count

WINDOW = 15 * 60.0
PER_LOGIN = 10
PER_ADDRESS = 30


class TooManyAttempts(Refused):
    """A login or an address has had too many wrong passwords."""

    http_status = 429

    def __init__(self, wait: float) -> None:
        minutes = math.ceil(wait / 60)
        super().__init__(
            f"too many wrong passwords; try again in {count(minutes, 'minute')}, "
            "or use a link from `llmgw ctl dashboard`"
        )
        self.retry_after = math.ceil(wait)


def _check_limits(db: Connection, login: str, address: str | None) -> None:
    since = time.time() - WINDOW
    counted = [(password_attempts.for_login(db, login, since), PER_LOGIN)]
    if address is not None:
        counted.append((password_attempts.from_address(db, address, since), PER_ADDRESS))
    if waits := [times[-limit] - since for times, limit in counted if len(times) >= limit]:
        raise TooManyAttempts(max(waits))


def _begin(db: Connection, login: str, address: str | None) -> tuple[str, str | None]:
    """A try counts before it is checked, or many sent at once would all pass the limit."""
    _check_limits(db, login, address)
    password_attempts.forget(db, time.time() - WINDOW)
    stored = accounts.password_hash(db, login) if login.isprintable() else None
    return password_attempts.add(db, login, address), stored


def _record_failure(db: Connection, login: str, address: str | None) -> None:
    # What names no account may be a password typed into the wrong field.
    who = login if login.isprintable() and accounts.get(db, login) else "an unknown login"
    events.record(db, SYSTEM, f"wrong password for {who}" + (f" from {address}" if address else ""))


async def verify(store: Store, login: str, password: str, address: str | None) -> str | None:
    """The hash that matched. Whoever acts on it checks, in that transaction, that it is still the account's."""
    # A caller who is over the limit never takes the writers' turn.
    await store.read(_check_limits, login, address)
    attempt, stored = await store.write(_begin, login, address)
    try:
        right = await passwords.matches(stored, password)
    except Unavailable:
        await store.write(password_attempts.remove, attempt)
        raise
    if not right:
        await store.write(_record_failure, login, address)
        return None
    await store.write(password_attempts.remove, attempt)
    return stored


def _save(db: Connection, author: str, login: str, hashed: str | None, keep: str | None = None) -> Account:
    if existing(db, login).sso and hashed:
        raise Refused(
            f"{login} signs in through the issuer, and so has no password; an admin can make it a local account "
            f"with `llmgw ctl accounts unlink {login}`"
        )
    accounts.set_password_hash(db, login, hashed)
    if hashed:
        grants.record(db, author, "password", login)
    sign_ins.end_all(db, login, but=keep)
    password_attempts.clear_login(db, login)
    events.record(db, author, f"{'set' if hashed else 'removed'} the password of {login}")
    return existing(db, login)


async def set_for(
    store: Store, author: str, login: str, password: str | None, precondition: Change[None] = lambda _: None
) -> Account:
    """For admins. None takes the password away."""
    await store.read(existing, login)
    hashed = None
    if password is not None:
        passwords.check_new(password, login)
        hashed = await passwords.hashed(password)

    def save(db: Connection) -> Account:
        precondition(db)
        return _save(db, author, login, hashed)

    return await store.write(save)


async def change_own(store: Store, caller: Caller, current: str, password: str) -> Account:
    """Ends every session but the caller's."""
    login, proven = caller.login, None
    account = await store.read(existing, login)
    passwords.check_new(password, login)
    if account.has_password:
        proven = await verify(store, login, current, None)
        if proven is None:
            raise Forbidden(
                f"the current password is wrong; an admin can set a new one with "
                f"`llmgw ctl accounts password {login}`"
            )
    elif caller.token:
        raise Forbidden(
            "a personal token cannot set a first password, which would outlive it; ask an admin for a link "
            f"from `llmgw ctl dashboard --account {login}`, and set it there"
        )
    hashed = await passwords.hashed(password)

    def save(db: Connection) -> Account:
        if accounts.password_hash(db, login) != proven:
            raise Refused("someone else has just changed this password; try again with the new one")
        return _save(db, login, login, hashed, keep=caller.session)

    return await store.write(save)
