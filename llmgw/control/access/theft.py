"""Finds and revokes the ways in that were made with the admin token."""

import math
import time
from typing import NamedTuple, cast

from sqlalchemy import Connection

from llmgw.control.access import accounts as account_changes
from llmgw.proto.accounts import TOKEN_HOLDER, Account, AccountChange, Role, highest
from llmgw.proto.events import SYSTEM
from llmgw.proto.sso import Identity
from llmgw.store import accounts, events, grants, identities, keys, personal_tokens, sign_ins
from llmgw.store.grants import Grant
from llmgw.util.readable import format_moment


class Finding(NamedTuple):
    """A grant that is still in force, and that the token's holder may have made."""

    grant: Grant
    what: str


def suspects(db: Connection, since: float) -> dict[str, float]:
    """The logins that the token's holder could act as, each with the time from which they could.

    A link, a password or a token for an account opens that account, and so whatever it made afterwards.
    """
    found, waiting = {TOKEN_HOLDER: since}, [TOKEN_HOLDER]
    while waiting:
        author = waiting.pop()
        for grant in grants.made_by(db, author, found[author]):
            opens_account = grant.kind not in ("key", "expiry", "ssh_key")
            if grant.account and opens_account and grant.at < found.get(grant.account, math.inf):
                found[grant.account] = grant.at
                waiting.append(grant.account)
    return found


def findings(db: Connection, suspected: dict[str, float]) -> list[Finding]:
    """Oldest first. Of several grants of one thing, only the first is listed."""
    made = [grant for login, at in suspected.items() for grant in grants.made_by(db, login, at)]
    first: dict[tuple[str, str | None, str], Grant] = {}
    for grant in sorted(made, key=lambda grant: grant.at):
        first.setdefault((grant.kind, grant.account, _which(grant)), grant)
    return [Finding(grant, what) for grant in first.values() if (what := _in_force(db, grant))]


def _which(grant: Grant) -> str:
    """Tells it from an account's other things of its kind."""
    if grant.kind in ("role", "subject"):
        return ""
    return grant.detail.split()[0] if grant.kind == "expiry" else grant.detail


def _in_force(db: Connection, grant: Grant) -> str | None:
    """What it is, in words. None if it has ended."""
    if grant.kind == "key":
        active = [
            key for key in keys.with_digest(db, grant.detail) if key.state not in ("expired", "revoked")
        ]
        return f"API key {active[0].name}" if active else None
    if grant.kind == "expiry":
        key, earlier = _prolonged(db, grant)
        if key.revoked_at is not None or (key.expires_at or math.inf) <= earlier:
            return None
        return f"expiry of the API key {key.name}, which goes back to {format_moment(earlier)}"
    if grant.kind == "subject":
        return _changed_subject(db, grant)
    if grant.kind == "token":
        token = personal_tokens.valid(db, grant.detail)
        return f"personal token {token.name}" if token else None
    account = accounts.get(db, grant.account or "")
    if account is None or account.removed_at is not None:
        return None
    if grant.kind == "password" and account.has_password:
        return "password"
    if grant.kind == "account" and grant.detail:
        return f"account of the subject {grant.detail}, which is removed again"
    if grant.kind == "ssh_key" and _other_ssh_keys(account, grant) != account.ssh_keys:
        return f"ssh key ending in {grant.detail.split()[1][-12:]}"
    if grant.kind == "role" and highest([cast(Role, grant.detail), account.role]) != grant.detail:
        return f"role {account.role}, which goes back to {grant.detail}"
    return None


def _prolonged(db: Connection, grant: Grant) -> tuple[keys.Key, float]:
    """The key, and when it was to expire."""
    sha256, earlier = grant.detail.split()
    return keys.with_digest(db, sha256)[0], float(earlier)


def _earlier_identity(grant: Grant) -> Identity | None:
    return Identity.model_validate_json(grant.detail) if grant.detail else None


def _changed_subject(db: Connection, grant: Grant) -> str | None:
    earlier, present = _earlier_identity(grant), identities.get(db, grant.account or "")
    if earlier is None:
        return f"single sign-on by the subject {present.subject}" if present else None
    if present and present.subject == earlier.subject and (earlier.may_act or not present.may_act):
        return None
    what = f"link to the subject {present.subject}" if present else "release from the issuer"
    return f"{what}; the account is suspended until {earlier.subject} signs in"


def _restore_subject(db: Connection, login: str, earlier: Identity | None) -> None:
    """An account of the issuer must not be left a local one, whose keys and tokens would work for ever."""
    identities.remove(db, login)
    if earlier is None:
        return
    why = "its subject was changed with an admin token that has been replaced"
    restored = {"state": "suspended", "why": why, "ends_at": time.time()}
    if identities.of_subject(db, [earlier.issuer], earlier.subject):
        # The subject has another account by now. This one stays suspended until an admin links it.
        restored["issuer"] = f"none for {login}"
    accounts.set_password_hash(db, login, None)
    identities.put(db, earlier.model_copy(update=restored))


def _other_ssh_keys(account: Account, grant: Grant) -> list[str]:
    """Whatever its comment has become."""
    return [key for key in account.ssh_keys if key.split()[1] != grant.detail.split()[1]]


def revoke(db: Connection, since: float) -> list[Finding]:
    suspected = suspects(db, since)
    found = findings(db, suspected)
    # Newest first, so that a subject is free when it goes back. Removals last, since they leave nothing to change.
    for grant, what in sorted(found, key=lambda each: (each.grant.kind == "account", -each.grant.at)):
        _undo(db, grant)
        whose = f" of {grant.account}" if grant.account else ""
        events.record(db, SYSTEM, f"revoked with the admin token{whose}: {what}")
    for login in suspected:
        sign_ins.end_all(db, login)
    return found


def _undo(db: Connection, grant: Grant) -> None:
    login = grant.account or ""
    if grant.kind == "key":
        for key in keys.with_digest(db, grant.detail):
            keys.change(db, key, revoked_at=time.time())
    elif grant.kind == "expiry":
        key, earlier = _prolonged(db, grant)
        keys.change(db, key, expires_at=earlier)
    elif grant.kind == "token":
        for token in personal_tokens.matching(db, grant.detail, None):
            personal_tokens.remove(db, token.login, token.name)
    elif grant.kind == "password":
        accounts.set_password_hash(db, login, None)
    elif grant.kind == "subject":
        _restore_subject(db, login, _earlier_identity(grant))
    elif grant.kind == "account":
        account_changes.remove(db, SYSTEM, login)
    elif grant.kind == "ssh_key":
        kept = _other_ssh_keys(account_changes.existing(db, login), grant)
        account_changes.change(db, SYSTEM, login, AccountChange(ssh_keys=kept))
    elif grant.kind == "role":
        account_changes.change(db, SYSTEM, login, AccountChange(role=cast(Role, grant.detail)))
