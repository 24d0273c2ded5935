"""Signing a browser in and out, and telling whose a session or a personal token is."""

import time

from sqlalchemy import Connection

from llmgw.control.access import passwords
from llmgw.control.access.accounts import existing
from llmgw.proto.accounts import TOKEN_HOLDER, Account, Caller, Role, SignedOut
from llmgw.proto.views import SignInLink
from llmgw.security.tokens import digest
from llmgw.store import (
    accounts,
    events,
    grants,
    identities,
    password_attempts,
    personal_tokens,
    restores,
    sign_ins,
)
from llmgw.store.database import Store
from llmgw.util.errors import Forbidden, Refused

PATH = "/admin/sign-in"
SSO_PATH = f"{PATH}/sso"
CALLBACK_PATH = f"{PATH}/callback"
LINK_LIFE = 15 * 60.0
SESSION_LIFE = 12 * 3600.0
SESSION_IDLE = 2 * 3600.0
NOTE_USE_EVERY = 60.0
"""Noting every use would make each read a write."""


def new_link(db: Connection, caller: Caller, account: str | None = None) -> SignInLink:
    login, expires_at = caller.acting_for(account), time.time() + LINK_LIFE
    if login != TOKEN_HOLDER:
        _refuse_if_unvouched(existing(db, login))
    secret = sign_ins.add(db, "link", login, expires_at, caller.token if login == caller.login else None)
    if login != caller.login:
        grants.record(db, caller.login, "link", login)
    events.record(db, caller.login, f"made a sign-in link for {login}")
    return SignInLink(path=f"{PATH}?token={secret}", expires_at=expires_at)


def _role(db: Connection, login: str) -> Role | None:
    if login == TOKEN_HOLDER:
        return "admin"
    account = accounts.get(db, login)
    if account is None or account.removed_at is not None:
        return None
    _refuse_if_unvouched(account)
    return account.role


def _refuse_if_unvouched(account: Account) -> None:
    """Such an account's sessions and links were ended, so only its personal tokens come this far."""
    if account.sso and not account.sso.may_act:
        raise Forbidden(
            f"the issuer no longer vouches for {account.login}; the account works again once its holder "
            "signs in to the dashboard with single sign-on"
        )


def refuse_if_restored(db: Connection, made_at: float) -> None:
    """Or the holder of a revoked token or an old password could confirm the restore that revives it."""
    restore = restores.get(db)
    if restore and restore.unconfirmed and made_at < restore.began:
        raise Refused(
            "a restore waits to be confirmed, and until then passwords, single sign-on and the backup's personal "
            "tokens are not accepted; use the admin token, or a link from `llmgw ctl dashboard`"
        )


def _still_valid(db: Connection, kind: sign_ins.Kind, secret: str) -> tuple[sign_ins.SignIn, Role] | None:
    found = sign_ins.find(db, kind, secret)
    if found is None or found.used_at < time.time() - SESSION_IDLE:
        return None
    if found.token and not personal_tokens.valid(db, found.token):
        return None
    role = _role(db, found.login)
    return (found, role) if role else None


def begin_session(db: Connection, login: str, how: str, token: str | None = None) -> str:
    events.record(db, login, how)
    return sign_ins.add(db, "session", login, time.time() + SESSION_LIFE, token)


def needs_password(db: Connection, secret: str) -> bool:
    """Whether this session's account has no other way back in, and the session may give it one."""
    session = sign_ins.find(db, "session", secret)
    account = accounts.get(db, session.login) if session and not session.token else None
    return account is not None and not account.has_password and account.sso is None


async def with_link(store: Store, secret: str) -> str | None:
    """Trades a link for a session's secret."""

    def redeem(db: Connection) -> str | None:
        if (valid := _still_valid(db, "link", secret)) is None:
            return None
        link = valid[0]
        sign_ins.remove(db, link.sha256)
        return begin_session(db, link.login, "signed in with a one-time link", link.token)

    # Anyone can send a made-up link, which must not take the writers' turn.
    return await store.write(redeem) if await store.read(_still_valid, "link", secret) else None


async def with_password(store: Store, login: str, password: str, address: str) -> str | None:
    """A session's secret. A wrong password and an unknown login look the same, and take as long."""
    login = login.strip().lower()
    await store.read(refuse_if_restored, 0)
    proven = await passwords.verify(store, login, password, address)

    def begin(db: Connection) -> str | None:
        if accounts.password_hash(db, login) != proven:
            return None
        password_attempts.clear_login(db, login)
        return begin_session(db, login, f"signed in with a password from {address}")

    return await store.write(begin) if proven else None


async def session_holder(store: Store, secret: str, *, active: bool) -> Caller | None:
    """`active` is false for a page that refreshes itself, which does not keep a session from going idle."""

    def look(db: Connection) -> tuple[Caller | None, float]:
        if (valid := _still_valid(db, "session", secret)) is None:
            return None, 0
        session, role = valid
        identity = identities.get(db, session.login)
        sign_in_by = identity.ends_at if identity else None
        return Caller(session.login, role, session.sha256, session.token, sign_in_by), session.used_at

    caller, used_at = await store.read(look) if secret else (None, 0)
    if caller and active and used_at < time.time() - NOTE_USE_EVERY:
        await store.write(sign_ins.touch, digest(secret))
    return caller


async def token_holder(store: Store, secret: str) -> Caller | None:
    sha256 = digest(secret)

    def look(db: Connection) -> tuple[Caller | None, float]:
        token = personal_tokens.valid(db, sha256)
        if token is None or (role := _role(db, token.login)) is None:
            return None, 0
        refuse_if_restored(db, token.created_at)
        return Caller(token.login, role, token=sha256), token.used_at or 0

    caller, used_at = await store.read(look)
    if caller and used_at < time.time() - NOTE_USE_EVERY:
        await store.write(personal_tokens.touch, sha256)
    return caller


def sign_out(db: Connection, caller: Caller) -> None:
    if caller.session:
        sign_ins.remove(db, caller.session)
        events.record(db, caller.login, "signed out")


def end_all(db: Connection, author: str, login: str) -> SignedOut:
    if login != TOKEN_HOLDER:
        existing(db, login)
    events.record(db, author, f"ended every session of {login}")
    return SignedOut(login=login, sessions=sign_ins.end_all(db, login))
