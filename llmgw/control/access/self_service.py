"""What someone who is no admin may give a key of their own."""

import time
from typing import Any

from sqlalchemy import Connection

from llmgw.proto.keys import RATES, Allowance, KeyLimits, KeyRequest
from llmgw.store import groups, keys
from llmgw.store.model_names import ModelNames
from llmgw.util.errors import Forbidden
from llmgw.util.readable import format_duration

COOLING = 60.0
"""An ended key keeps its place for so long. A new key has a new minute's worth, so swapping would beat a limit."""


def allowance_in(db: Connection, login: str, group: str | None) -> Allowance | None:
    """For a key that charges `group`. A group's budget bounds its members' keys, so they need no allowance."""
    if allowance := keys.allowance_of(db, login):
        return allowance
    found = groups.get(db, group) if group else None
    return Allowance(account=login) if found and found.budget else None


def offers(db: Connection, login: str) -> list[KeyRequest]:
    """The widest key that the account may make itself, for each group that it may make one in."""
    found = []
    own: dict[str | None, list[str] | None] = {
        each.name: each.models for each in groups.of_account(db, login)
    }
    for name, bound in (own or {None: None}).items():
        allowance = allowance_in(db, login, name)
        if allowance and allowance.keys:
            models = ModelNames(db).within(allowance.models, bound)
            widest = KeyRequest(
                name=login, account=login, group=name, **allowance.model_dump(include={*RATES})
            )
            found.append(widest.model_copy(update={"models": models}))
    return found


def refusal(login: str, why: str) -> Forbidden:
    return Forbidden(f"{why}; an admin can change that with `llmgw ctl keys allow {login}`")


def not_allowed(login: str, group: str | None) -> Forbidden:
    if group is None:
        return refusal(login, f"{login} is not allowed to make keys")
    return refusal(login, f"{login} is not allowed to make keys in the group {group}, which has no budget")


def too_high(login: str, allowance: Allowance, field: str) -> Forbidden:
    if field == "models":
        return refusal(login, f"{login} may use only {', '.join(allowance.models or ())}")
    most = getattr(allowance, field)
    return refusal(
        login, f"--{field} can be at most {format_duration(most) if field == 'expires' else most} for {login}"
    )


def within_allowance(db: Connection, login: str, request: KeyRequest) -> KeyRequest:
    """What the request leaves open is as high as allowed."""
    allowance = allowance_in(db, login, request.group)
    if allowance is None or not allowance.keys:
        raise not_allowed(login, None if allowance else request.group)
    lately = time.time() - COOLING
    own = [key for key in keys.of_account(db, login) if key.origin == "owner"]
    counted = [k for k in own if all(end is None or end > lately for end in (k.revoked_at, k.expires_at))]
    if len(counted) >= allowance.keys:
        raise Forbidden(
            f"{login} may have {allowance.keys} keys, and one counts for a minute after its end; "
            f"revoke one and wait, or an admin can change that with `llmgw ctl keys allow {login}`"
        )
    for field in (*RATES, "expires"):
        wanted, most = getattr(request, field), getattr(allowance, field)
        if wanted is not None and most is not None and wanted > most:
            raise too_high(login, allowance, field)
    if allowance.models is not None and set(request.models or ()) - set(allowance.models):
        raise too_high(login, allowance, "models")
    left_open = [field for field in KeyLimits.model_fields if getattr(request, field) is None]
    return request.model_copy(update={field: getattr(allowance, field) for field in left_open})


def cuts(key: keys.Key, allowance: Allowance) -> dict[str, Any]:
    """The values that bring the key down to the allowance."""
    most = {rate: getattr(allowance, rate) for rate in RATES}
    most["expires_at"] = allowance.expires and key.created_at + allowance.expires
    found = {
        field: limit
        for field, limit in most.items()
        if limit is not None and (getattr(key, field) is None or getattr(key, field) > limit)
    }
    if allowance.models is not None and (key.models is None or set(key.models) - set(allowance.models)):
        found["models"] = [name for name in allowance.models if key.models is None or name in key.models]
    return found
