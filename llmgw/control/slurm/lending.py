"""`ctl slurm lend`: choosing which of the nodes may go, and claiming those together."""

import time
from collections.abc import Mapping
from dataclasses import replace

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.events import because, terms
from llmgw.control.maintenance import facility
from llmgw.control.planning import fleet
from llmgw.control.slurm import handover, lines
from llmgw.placement import dry_run, power
from llmgw.placement.capacity import CapacityIndex
from llmgw.proto.fleet import Claim, Fleet, Keeps
from llmgw.proto.slurm import OWNER, Lending, LendRequest, handover_ref
from llmgw.slurm import lending
from llmgw.store import claims, events, intent_times, replicas, signals, slurm
from llmgw.store.decisions import Change, Overtaken
from llmgw.util.readable import format_moment


def window_of(id: str) -> str:
    """Where schedules stamp their lends. One that is caught up late must not take another's for an operator's."""
    return f"window/{id}"


def lent_out(seen: Fleet, ids: list[str], now: float) -> Fleet:
    """As if forced, to see what the lend would cost."""
    claim = Claim(OWNER, "drain", now, keeps="none")
    return replace(
        seen,
        nodes=tuple(
            replace(n, lent=True, claims=(*n.claims, claim)) if n.id in ids else n for n in seen.nodes
        ),
    )


def choose(
    seen: Fleet, ids: list[str], force: bool, now: float, *, keep_last: bool = False
) -> dict[str, str]:
    """Why each node that cannot be lent cannot. Where not all can, those that come first are."""
    by_id, refused = {node.id: node for node in seen.nodes}, {}
    for id in ids:
        if id not in by_id or by_id[id].silent:
            refused[id] = "it is not being heard from"
        elif obstacle := lending.claim_in_the_way(by_id[id].claims):
            refused[id] = obstacle
    protected = not force and (keep_last or any(model.keep_serving for model in seen.models))
    before = lending.running(dry_run.filled(seen, now)) if protected else None

    def in_the_way(together: list[str], newcomers: list[str]) -> str | None:
        after = lent_out(seen, together, now)
        obstacle = lending.cap_in_the_way(power.draws(after), newcomers)
        if obstacle is None and before is not None:
            left = lending.running(dry_run.filled(after, now))
            obstacle = lending.model_in_the_way(seen, before, left)
            if obstacle is None and keep_last:
                obstacle = lending.last_replica_in_the_way(before, left)
        return obstacle

    # Each try plays all the moves through, so nodes are tried in batches, which are halved until they pass.
    waiting = [id for id in ids if id not in refused]
    chosen: list[str] = []
    size = len(waiting)
    while batch := waiting[:size]:
        obstacle = in_the_way(chosen + batch, batch)
        if obstacle is None:
            chosen += batch
            waiting, size = waiting[size:], 2 * size
        elif len(batch) == 1:
            refused[waiting.pop(0)], size = obstacle, 1
        else:
            size = len(batch) // 2
    return refused


def _keeps(
    config: ServerConfig, grace: float | None, earlier: Keeps | None, force: bool, scheduled: bool
) -> Keeps:
    """A lend asks for the node's GPUs, so even the built-in grace stops the replicas that a model can spare."""
    if force:
        return "none"
    keeps = facility.keeps(config, grace, None if earlier == "none" else earlier)
    return "last" if scheduled or keeps == "all" else keeps


def refusals(
    db: Connection, seen: Fleet, ids: list[str], force: bool, now: float, *, keep_last: bool
) -> dict[str, str]:
    """Why each of these nodes that cannot be lent cannot."""
    unfit = {id: why for id in ids if (why := lines.why_unfit(db, id))}
    return unfit | choose(seen, [id for id in ids if id not in unfit], force, now, keep_last=keep_last)


def _is_new(member: slurm.Member) -> bool:
    return member.phase not in ("lending", "lent")


def _to_judge(members: Mapping[str, slurm.Member]) -> list[str]:
    return [id for id, member in members.items() if _is_new(member) and not member.leaving]


def prepare_cap_check(seen: Fleet, ids: list[str], now: float) -> Change[None]:
    """The planner goes on while a lend decides, and may give replicas the power that the lend has counted on."""
    capacity = CapacityIndex(lent_out(seen, ids, now))
    known = {replica.id: replica for replica in seen.replicas}

    def check(db: Connection) -> None:
        reserved = replicas.reserved_ids(db)
        for id in known.keys() - reserved:
            capacity.release(known.pop(id))
        for id, replica in fleet.replicas_now(db, reserved - known.keys()).items():
            capacity.take(known.setdefault(id, replica))
        if any(capacity.over_cap(capacity.hosts[id]) for id in ids):
            raise Overtaken

    return check


def prepare(
    db: Connection,
    config: ServerConfig,
    author: str,
    request: LendRequest,
    until: float | None = None,
    at: float | None = None,
) -> Change[Lending]:
    """A schedule gives `until`, and then no model loses its last replica."""
    members = handover.require_all(db, request.nodes)
    judged = _to_judge(members)
    now, seen = time.time(), fleet.snapshot(db, config)
    refused = refusals(db, seen, judged, request.force, now, keep_last=until is not None) if judged else {}
    chosen = [id for id in judged if id not in refused]
    check_caps = prepare_cap_check(seen, chosen, now) if chosen and seen.facility.budgets else None

    def lend(db: Connection) -> Lending:
        members = handover.require_all(db, request.nodes)
        if judged != _to_judge(members):
            raise Overtaken
        if check_caps:
            check_caps(db)
        leaving = {id: "it is leaving Slurm" for id, member in members.items() if member.leaving}
        return _claim(db, config, author, request, members, refused | leaving, until, at)

    return lend


def _note_refusal(db: Connection, author: str, member: slurm.Member, why: str, *, scheduled: bool) -> None:
    # On a node that is being taken back, it would fail the reclaim for whoever follows that.
    if member.phase != "llmgw":
        return
    slurm.save(db, member, author, refusal=why)
    # A schedule asks again and again, and gets the same answer.
    if not scheduled or member.refusal != why:
        events.record(db, author, f"could not lend {member.node} to Slurm: {why}", node=member.node)


def _claim(
    db: Connection,
    config: ServerConfig,
    author: str,
    request: LendRequest,
    members: Mapping[str, slurm.Member],
    refused: dict[str, str],
    until: float | None,
    at: float | None,
) -> Lending:
    """In one transaction, so that the planner sees all the claims at once and moves no replica twice.

    A node that is lent already, and keeps its end, is neither in `lent` nor in `refused`.
    """
    now = time.time()
    deadline = None if request.deadline is None else now + request.deadline
    intent_times.stamp_all(
        db, [handover_ref(id).id if until is None else window_of(id) for id in members], at or now
    )
    stored, changed, new_claims, entries = claims.of_owner(db, members, OWNER), {}, [], []
    for id, member in members.items():
        if id in refused:
            _note_refusal(db, author, member, refused[id], scheduled=until is not None)
            continue
        # A node that an operator has lent stays lent past a window's end, and of two windows the later end counts.
        first = _is_new(member) or member.by_demand
        ends = until if first else member.until and until and max(member.until, until)
        if member.phase == "lent" and ends == member.until and not member.by_demand:
            continue
        asked: dict[str, object] = {"by_demand": False, "kept": member.kept and until is not None}
        asked |= {"asked_by": author, "reason": request.reason, "until": ends}
        if member.phase == "lent":
            changed[id] = member.model_copy(update=asked)
            end = format_moment(ends) if ends else "it is reclaimed"
            entries.append(
                events.Entry(f"{id} stays lent to Slurm until {end}{because(request.reason)}", [id])
            )
            continue
        earlier = None if _is_new(member) else stored.get(id)
        # A schedule that is set again without --force takes back its own.
        scheduled = ends is not None
        force = request.force or (member.force and not _is_new(member) and not scheduled)
        changed[id] = handover.entered(member, "lending", force=force, deadline=None, refusal="", **asked)
        kept = earlier.grace_ends if earlier and request.grace is None else None
        grace_ends = kept or now + (config.drain_grace if request.grace is None else request.grace)
        # A schedule's grace is no consent, not even on a node that an operator is lending.
        written = request.grace if until is None else None
        keeps = _keeps(config, written, earlier.keeps if earlier else None, force, scheduled)
        last_moment = deadline or (earlier.deadline if earlier else None)
        new_claims.append(handover.claim(id, author, "drain", grace_ends, last_moment, keeps))
        given = terms(force=request.force, grace=request.grace, deadline=request.deadline)
        entries.append(events.Entry(f"lending {id} to Slurm{given}{because(request.reason)}", [id]))
    lent = list(changed)
    slurm.save_all(db, [(members[id], changed[id]) for id in lent], author)
    signals.send_all(db, map(handover_ref, lent), "lend", author, request.reason)
    claims.put(db, *new_claims)
    events.record_many(db, author, entries)
    return Lending(
        operations=[handover_ref(id).id for id in lent], lent=lent, refused=refused, deadline=deadline
    )
