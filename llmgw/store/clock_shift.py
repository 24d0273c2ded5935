"""Moves stored times when the clock jumps. A new column that holds a deadline or a lease belongs in a list here."""

from sqlalchemy import Connection, update

from llmgw.host.clock import LEAST_JUMP
from llmgw.store import operations, routes, slurm, tables, usage
from llmgw.store.tables import access, hearing, servers, sso, traffic

_COUNTDOWNS = {
    tables.claims: ("since", "grace_ends", "deadline"),
    tables.holds: ("since", "deadline"),
    tables.replicas: ("created_at", "retry_at", "stops_at"),
    tables.intent_times: ("at",),
    servers.servers: ("started_at", "seen_at"),
    access.sign_ins: ("used_at", "expires_at"),
    access.password_attempts: ("at",),
    sso.refresh_tokens: ("expires_at", "check_at"),
}
_DATED = [
    (traffic.api_keys, ["created_at", "expires_at"]),
    (traffic.api_keys, ["revoked_at"]),
    (traffic.api_keys, ["used_at"]),
    (access.personal_tokens, ["created_at", "expires_at"]),
    (access.personal_tokens, ["used_at"]),
    (tables.operations, ["started_at"]),
    (tables.operations, ["updated_at"]),
    (tables.models, ["created_at"]),
    (tables.models, ["updated_at"]),
    (tables.nodes, ["seen_at"]),
    (hearing.listeners, ["written_at", "heard_at"]),
    (tables.replica_logs, ["kept_at"]),
]
"""The first column says when the row was written."""


def keep_time_left(db: Connection, jump: float) -> None:
    """Every deadline, grace and wait has as long to run after the jump as it had before."""
    for table, names in _COUNTDOWNS.items():
        db.execute(update(table).values({name: table.c[name] + jump for name in names}))
    # A suspension's time is an expiry at the gateways, and must never move into their future.
    people = sso.identities.c
    shifted = {name: people[name] + jump for name in ("vouched_at", "refused_at", "ends_at", "remind_at")}
    db.execute(update(sso.identities).where(people.state != "suspended").values(shifted))
    for member in slurm.members(db).values():
        times = {"deadline": member.deadline, "until": member.until}
        if moved := {name: at + jump for name, at in times.items() if at is not None}:
            slurm.save(db, member, operations.SYSTEM, **moved)
    for schedule in slurm.schedules(db).values():
        slurm.save_schedule(db, schedule.model_copy(update={"set_at": schedule.set_at + jump}))


def redate(db: Connection, jump: float, now: float) -> None:
    """Corrects what was written while the clock was ahead, so that a key for a day does not last for years."""
    keys = traffic.api_keys
    db.execute(
        update(keys).where(keys.c.created_at > now + LEAST_JUMP).values(revision=routes.key_changed(db))
    )
    for table, names in _DATED:
        in_the_future = table.c[names[0]] > now + LEAST_JUMP
        db.execute(update(table).where(in_the_future).values({name: table.c[name] + jump for name in names}))
    usage.redate(db, now + LEAST_JUMP, jump)
