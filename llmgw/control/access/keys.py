"""API keys. An admin makes any; everyone else only their own, within an allowance."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from llmgw.control.access import groups, self_service
from llmgw.control.access.named_secrets import lookup, quoted
from llmgw.proto.keys import EVERYONE, RATES, Allowance, KeyLimits, KeyRequest, KeyView, NewKey
from llmgw.security.tokens import digest, new_token
from llmgw.store import accounts, events, grants, keys, models
from llmgw.util.errors import Forbidden, NotFound, Refused, did_you_mean
from llmgw.util.readable import few, format_duration, format_moment

PREFIX = "sk-llmgw-"
MOST_LISTED = 50


def create(db: Connection, author: str, request: KeyRequest, *, admin: bool) -> NewKey:
    owner = request.account or (_admins_own(db, author, request.group) if admin else author)
    if not admin and owner != author:
        raise Forbidden("only an admin can make a key for another account; leave out --account")
    if owner is not None:
        _require_account(db, owner)
    request = request.model_copy(update={"account": owner})
    request = request.model_copy(update={"group": groups.to_charge(db, owner, request.group, request.models)})
    if not admin:
        request = self_service.within_allowance(db, author, request)
    for earlier in keys.named(db, request.name, owner):
        if earlier.state != "expired":
            raise Refused(
                f"a key named {request.name!r} exists; choose another name, "
                "or `llmgw ctl keys revoke` it first"
            )
        keys.change(db, earlier, revoked_at=time.time())
    key = new_token(PREFIX)
    keys.add(db, request, key, "admin" if admin else "owner")
    grants.record(db, author, "key", owner, digest(key))
    events.record(db, author, f"created key {title(request.name, owner)}: {in_words(request)}")
    notes = unknown_models(db, request.models)
    if not admin:
        notes = [f"Its limits: {in_words(request)}."]
    elif request.group:
        notes.append(f"It charges the group {request.group}{'' if owner else ', and has no account'}.")
    return NewKey(name=request.name, key=key, notes=notes)


def _admins_own(db: Connection, login: str, group: str | None) -> str | None:
    """A key for a group that the admin is not in is that group's, and has no account."""
    account = accounts.get(db, login)
    if account and account.removed_at is None and group in (None, *account.groups):
        return login
    return None


def find(db: Connection, author: str, which: str, account: str | None, *, admin: bool) -> keys.Key:
    """`which` is the key's name, its listed prefix or its value."""
    if not admin and account not in (None, author):
        raise Forbidden("only an admin can change or revoke another account's key")
    owner = account if admin else author
    key = _by_name(db, which, owner) or _by_secret(db, which, owner)
    if key is None:
        near = did_you_mean(which, keys.names_near(db, which, owner))
        raise NotFound(f"there is no valid key {quoted(which)}{near}; `llmgw ctl keys list` lists them")
    return key


def revoke(db: Connection, author: str, which: str, account: str | None = None, *, admin: bool) -> KeyView:
    key = find(db, author, which, account, admin=admin)
    if key.revoked_at is not None:
        return key.view()
    events.record(db, author, f"revoked key {title(key.name, key.account)}")
    return keys.change(db, key, revoked_at=time.time()).view()


def _by_name(db: Connection, name: str, owner: str | None) -> keys.Key | None:
    # A key with no account has no other way to be named, so it comes first.
    found = keys.named(db, name, owner)
    if not found and owner is None:
        found = keys.named_by_anyone(db, name)
    if len(found) > 1:
        whose = ", ".join(sorted(str(key.account) for key in found))
        raise Refused(f"several accounts have a key named {name!r} ({whose}); say which with --account")
    return found[0] if found else None


def _by_secret(db: Connection, text: str, owner: str | None) -> keys.Key | None:
    """Revoked keys count, or the same command given twice could revoke two that share a prefix."""
    if (wanted := lookup(text, PREFIX)) is None:
        return None
    found = (
        keys.with_digest(db, wanted.sha256) if wanted.sha256 else keys.with_prefix(db, wanted.prefix or "")
    )
    found = [key for key in found if owner in (None, key.account)]
    if len(found) > 1:
        titles = ", ".join(title(key.name, key.account) for key in found)
        raise Refused(f"several keys have that prefix ({titles}); give the name or the whole key")
    return found[0] if found else None


def revoke_accounts(db: Connection, author: str, logins: Sequence[str]) -> None:
    """For accounts that are removed. Should a login come back, it starts with nothing."""
    keys.drop_allowance(db, *logins)
    listed = [key for key in keys.revoke_all_of(db, *logins) if key.origin != "playground"]
    events.record_many(
        db,
        author,
        [events.Entry(f"revoked key {title(key.name, key.account)} with its account") for key in listed],
    )


def allow(db: Connection, author: str, allowance: Allowance) -> Allowance:
    """Replaces the earlier one. Keys that accounts made for themselves are cut down to it, and never raised."""
    cut = _to_cut(db, allowance)
    keys.set_allowance(db, allowance)
    who = "every account" if allowance.account == EVERYONE else allowance.account
    events.record(db, author, f"allowed {who} {allowance.keys} keys: {in_words(allowance)}")
    keys.cut_down(db, cut)
    titles = (title(key.name, key.account) for key, _ in cut)
    events.record_many(db, author, [events.Entry(f"cut key {each} down to the allowance") for each in titles])
    return allowance


def disallow(db: Connection, author: str, account: str) -> Allowance:
    who = "every account" if account == EVERYONE else account
    allowance = keys.allowance_of(db, account)
    if allowance is None or allowance.account != account:
        raise NotFound(f"there is no allowance for {who}; `llmgw ctl keys allowances` lists them")
    keys.drop_allowance(db, account)
    events.record(db, author, f"removed the allowance of {who}")
    return allowance


def preview_allowance(db: Connection, allowance: Allowance) -> list[str]:
    """What `allow` would do to the keys that exist."""
    cut = _to_cut(db, allowance)
    notes = [
        f"The key {title(key.name, key.account)} gets {_cuts_in_words(cuts)}."
        for key, cuts in cut[:MOST_LISTED]
    ]
    if len(cut) > MOST_LISTED:
        notes.append(f"{len(cut) - MOST_LISTED} more keys are cut down.")
    return unknown_models(db, allowance.models) + notes


def _to_cut(db: Connection, allowance: Allowance) -> list[tuple[keys.Key, dict[str, Any]]]:
    """No later allowance gives a key its models back, so a misspelt one must not take them."""
    if allowance.account == EVERYONE:
        concerned, in_force = keys.made_by_owners(db), {each.account: each for each in keys.allowances(db)}
    else:
        _require_account(db, allowance.account)
        concerned, in_force = keys.of_account(db, allowance.account), {}
    cut = [
        (key, cuts)
        for key in concerned
        if key.origin == "owner" and key.revoked_at is None
        if (cuts := self_service.cuts(key, in_force.get(key.account or "", allowance)))
    ]
    losing = [
        title(key.name, key.account) for key, cuts in cut if "models" in cuts and key.state != "expired"
    ]
    if losing and (unknown := unknown_models(db, allowance.models)):
        raise Refused(
            f"{unknown[0]} Correct that name or leave it out: these keys would lose models for good: {few(losing)}"
        )
    return cut


def _cuts_in_words(cuts: dict[str, Any]) -> str:
    parts = [f"{rate} {cuts[rate]}" for rate in RATES if rate in cuts]
    if "models" in cuts:
        parts.append(f"only {', '.join(cuts['models'])}" if cuts["models"] else "no model at all")
    if "expires_at" in cuts:
        parts.append(f"an end at {format_moment(cuts['expires_at'])}")
    return "; ".join(parts)


def _require_account(db: Connection, login: str) -> None:
    account = accounts.get(db, login)
    if account is None or account.removed_at is not None:
        near = did_you_mean(login, (each.login for each in accounts.current(db)))
        raise NotFound(f"there is no account {login[:80]!r}{near}; add it with `llmgw ctl accounts add`")


def unknown_models(db: Connection, names: list[str] | None) -> list[str]:
    """Not an error: a key is often made before its model."""
    known = {
        name for spec in models.specs(db).values() for name in (spec.name, *spec.aliases, *spec.adapters)
    }
    return [
        f"There is no model {name!r} yet{did_you_mean(name, known)}."
        for name in names or ()
        if name not in known
    ]


def title(name: str, account: str | None) -> str:
    return f"{name} of {account}" if account else name


def in_words(limits: KeyLimits) -> str:
    parts = []
    if isinstance(limits, KeyRequest):
        parts += [f"group {limits.group}"] if limits.group else []
        parts += [f"tokens {limits.budget}"] if limits.budget else []
    parts += [f"models {', '.join(limits.models)}"] if limits.models else []
    parts += [f"{rate} {value}" for rate in RATES if (value := getattr(limits, rate))]
    parts += [f"expires after {format_duration(limits.expires)}"] if limits.expires else []
    return "; ".join(parts) or "no limits"
