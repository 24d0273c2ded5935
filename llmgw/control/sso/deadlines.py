"""When access ends for those whom the issuer has refused, or has not vouched for in a long time."""

import time
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.config.sso import GRACE, MAX_AGE, SsoSettings
from llmgw.control.sso.people import AUTHOR, NOT_ALLOWED
from llmgw.proto.sso import Identity
from llmgw.store import clock, events, identities, refresh_tokens, sign_ins
from llmgw.util.readable import format_duration

NOTICE = 0.25
"""The last part of `max_age`, in which a person is asked to sign in again."""
WAVE_SHARE, WAVE_LEAST = 0.1, 5
"""More refusals than both of these within one `grace` are a wave: the issuer has lost its tokens or let them
expire, more likely than that so many people have left. They get `max_age` in place of `grace`."""


class Step(NamedTuple):
    """A change to an identity, which holds only if the identity is still as it was read."""

    before: Identity
    after: Identity


def plan(db: Connection, settings: SsoSettings | None) -> list[Step]:
    """With no settings, nobody can vouch for the accounts of a former issuer, and they run out like any other."""
    if clock.is_unsettled(db):
        return []
    grace, max_age = (settings.grace, settings.max_age) if settings else (GRACE, MAX_AGE)
    now, every, checked = time.time(), identities.unsuspended(db), refresh_tokens.holders(db)
    wave, notice = _wave(every, grace), NOTICE * max_age
    steps = []
    for before in every:
        after, oldest = before, before.vouched_at + max_age
        if before.state == "vouched" and now > oldest - notice:
            why = f"the issuer has not vouched for it within {format_duration(max_age)}"
            # However late this is noticed, there is time to sign in.
            ends_at = max(oldest, now + min(grace, notice))
            after = before.model_copy(update={"state": "ending", "why": why, "ends_at": ends_at})
        elif before.state == "vouched":
            after = before.model_copy(update={"ends_at": None if before.login in checked else oldest})
        elif before.login in wave and oldest > (before.ends_at or 0):
            after = before.model_copy(update={"ends_at": oldest})
        elif now >= (before.ends_at or 0):
            after = before.model_copy(update={"state": "suspended", "ends_at": now})
        if after != before:
            steps.append(Step(before, after))
    return steps


def _wave(every: list[Identity], grace: float) -> set[str]:
    """The logins of those whose refusal came among too many others. Leaving a group is no lost token."""
    refused = sorted(
        (each.refused_at, each.login) for each in every if each.refused_at and each.why != NOT_ALLOWED
    )
    most = int(max(WAVE_LEAST, WAVE_SHARE * len(every)))
    found: set[str] = set()
    taken = 0
    for first in range(len(refused) - most):
        if refused[first + most][0] - refused[first][0] <= grace:
            found.update(login for _, login in refused[max(first, taken) : first + most + 1])
            taken = first + most + 1
    return found


def carry_out(db: Connection, steps: list[Step]) -> None:
    for before, after in steps:
        if identities.get(db, before.login) != before:
            continue
        identities.put(db, after)
        if after.state == "suspended":
            sign_ins.end_all(db, after.login)
            refresh_tokens.remove(db, after.login)
            events.record(db, AUTHOR, f"suspended {after.login}: {after.why}")


def in_a_wave(db: Connection, settings: SsoSettings) -> list[str]:
    """The logins of those who were refused, and yet keep their keys for longer than `grace`."""
    return sorted(
        each.login
        for each in identities.refused(db)
        if (each.ends_at or 0) > (each.refused_at or 0) + settings.grace + 1
    )
