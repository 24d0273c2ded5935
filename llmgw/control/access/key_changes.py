"""Changing an API key. Its owner can give it nothing that they could not give a new one."""

import time
from typing import Any

from sqlalchemy import Connection

from llmgw.control.access import groups, keys, self_service
from llmgw.proto.keys import RATES, KeyChange, KeyView
from llmgw.store import events, grants
from llmgw.store import groups as stored_groups
from llmgw.store import keys as stored
from llmgw.util.errors import BadInput, Forbidden, Refused
from llmgw.util.readable import format_moment


def change(db: Connection, author: str, request: KeyChange, *, admin: bool) -> KeyView:
    key = keys.find(db, author, request.name, request.account, admin=admin)
    if key.revoked_at is not None:
        raise Refused(f"the key {key.name} is revoked; make a new one with `llmgw ctl keys create`")
    values = _values(request)
    _check_group(db, key, values)
    if not admin:
        values |= _within_allowance(db, author, key, values)
    elif key.account != author:
        # Or its owner could lift a limit that the admin has set.
        values["origin"] = "admin"
    changed = stored.change(db, key, **values).view()
    grants.record_expiry(db, author, key, changed.expires_at)
    events.record(db, author, f"changed key {keys.title(key.name, key.account)}: {in_words(changed)}")
    return changed


def _values(request: KeyChange) -> dict[str, Any]:
    values = {
        name: getattr(request, name)
        for name in ("group", "budget", "models", "expires", *RATES)
        if getattr(request, name) is not None
    }
    values |= dict.fromkeys(request.clear)
    if not values:
        raise BadInput(
            "nothing to change; give --group, --tokens, --models, --rpm, --tpm, --concurrent or --expires"
        )
    if "expires" in values:
        life = values.pop("expires")
        values["expires_at"] = life and time.time() + life
    return values


def _check_group(db: Connection, key: stored.Key, values: dict[str, Any]) -> None:
    group = values.get("group", key.group)
    if group is None:
        if "group" in values and key.account and stored_groups.of_account(db, key.account):
            raise Refused(
                f"{key.account} is in a group, so each of their keys charges one; choose it with --group"
            )
    elif "group" in values or values.get("models"):
        groups.to_charge(db, key.account, group, values.get("models", key.models))


def _within_allowance(db: Connection, login: str, key: stored.Key, values: dict[str, Any]) -> dict[str, Any]:
    """A limit that is taken away becomes as high as allowed."""
    if key.origin != "owner":
        raise Forbidden(f"an admin has set the limits of the key {key.name}, so only an admin can change it")
    if key.state == "expired":
        raise Refused(f"the key {key.name} has expired; make a new one with `llmgw ctl keys create`")
    changed = key.model_copy(update=values)
    if key.group and not changed.group:
        raise Forbidden("only an admin can take a key out of its group")
    if (allowance := self_service.allowance_in(db, login, changed.group)) is None:
        raise self_service.not_allowed(login, changed.group)
    cuts = self_service.cuts(changed, allowance)
    for field in cuts:
        if values.get(field) is not None:
            raise self_service.too_high(login, allowance, field.removesuffix("_at"))
    return cuts


def in_words(key: KeyView) -> str:
    parts = [f"group {key.group}"] if key.group else []
    parts += [f"tokens {key.budget}"] if key.budget else []
    parts += [f"models {', '.join(key.models) or 'none'}"] if key.models is not None else []
    parts += [f"{rate} {value}" for rate in RATES if (value := getattr(key, rate))]
    parts += [f"expires at {format_moment(key.expires_at)}"] if key.expires_at else []
    return "; ".join(parts) or "no limits"
