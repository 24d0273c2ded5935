"""One node's way between llmgw and Slurm.

The store's claim keeps replicas off from the first moment of a lend until the node has confirmed that the last
job is gone. Slurm is asked to use the node only when no reservation is left on it.
"""

import time
from typing import Literal

from sqlalchemy import Connection

from llmgw.control.events import because, terms
from llmgw.control.jobs import count_jobs, observed_state
from llmgw.control.slurm import lines, munge_key
from llmgw.proto import fleet
from llmgw.proto.slurm import (
    OWNER,
    Confirmation,
    HandoverIntent,
    ReclaimRequest,
    SlurmSettings,
    Started,
    handover_ref,
)
from llmgw.proto.slurm_node import DesiredState, ObservedState
from llmgw.slurm.lending import claim_in_the_way
from llmgw.store import claims, events, intent_times, models, nodes, operations, replicas, signals, slurm
from llmgw.store.claims import Claim
from llmgw.store.operations import SYSTEM
from llmgw.store.slurm import Member
from llmgw.util.errors import NotFound, Refused, did_you_mean
from llmgw.util.readable import format_moment

Want = Literal["open", "closed", "ours"]


def enabled(db: Connection) -> SlurmSettings:
    settings = slurm.settings(db)
    if settings.controller is None or settings.disabling:
        raise Refused(
            "Slurm is not enabled; start with `llmgw ctl slurm enable --controller NODE --all-nodes`"
        )
    return settings


def require(db: Connection, id: str) -> Member:
    if member := slurm.member(db, id):
        return member
    enabled(db)
    near = did_you_mean(id, slurm.members(db))
    raise NotFound(f"{id} is not one of Slurm's nodes{near}; `llmgw ctl slurm nodes add` makes it one")


def claim(
    id: str,
    author: str,
    effect: Literal["cordon", "drain"],
    grace_ends: float | None = None,
    deadline: float | None = None,
    keeps: fleet.Keeps = "all",
) -> Claim:
    reason = "being lent to Slurm" if effect == "drain" else "Slurm has it"
    times = {"since": time.time(), "grace_ends": grace_ends, "deadline": deadline, "keeps": keeps}
    return Claim.model_validate(
        {"node": id, "owner": OWNER, "effect": effect, "reason": reason, "author": author} | times
    )


def reclaim(db: Connection, author: str, request: ReclaimRequest, at: float | None = None) -> Started:
    now = time.time()
    for id in request.nodes:
        intent_times.stamp(db, handover_ref(id).id, at or now)
        member = require(db, id)
        if member.phase != "llmgw":
            member = note_command(db, member, "reclaim", author, request.reason)
            what = f"reclaiming {id} from Slurm{terms(deadline=request.deadline)}{because(request.reason)}"
            events.record(db, author, what, node=id)
        reclaim_one(db, author, member, None if request.deadline is None else now + request.deadline)
    return Started(operations=[handover_ref(id).id for id in dict.fromkeys(request.nodes)])


def note_command(db: Connection, member: Member, name: str, author: str, reason: str) -> Member:
    """Keeps who asked and why, and sends the node's workflow the signal `name`."""
    member = slurm.save(db, member, author, asked_by=author, reason=reason)
    signals.send(db, handover_ref(member.node), name, author, reason)
    return member


def reclaim_one(db: Connection, author: str, member: Member, deadline: float | None = None) -> Member:
    if not member.may_have_jobs:
        return _back(db, member)
    # Taking a node back early does not let its jobs run past their window.
    deadline = deadline or member.deadline or member.until
    return take_from_slurm(db, author, slurm.save(db, member, author, deadline=deadline))


def take_from_slurm(db: Connection, author: str, member: Member) -> Member:
    claims.put(db, claim(member.node, author, "cordon"))
    member = slurm.save(db, member, author, phase="reclaiming", until=None, refusal="")
    if member.posture is None or member.posture.want != "ours" or member.confirmed:
        member = slurm.save(db, member, posture=_next(member, "ours"), confirmed=False)
    return member


def _back(db: Connection, member: Member, refusal: str = "") -> Member:
    claims.lift(db, member.node, OWNER)
    member = slurm.save(db, member, phase="llmgw", until=None, deadline=None, force=False, refusal=refusal)
    if member.leaving:
        slurm.drop(db, member.node)
        munge_key.left(db, member.node)
    return member


def _next(member: Member, want: Want, requeue: bool = False) -> DesiredState:
    # From the clock, so that it still rises for a node that left Slurm and came back.
    number = max(int(time.time() * 1000), member.posture.number + 1 if member.posture else 0)
    return DesiredState(
        want=want, number=number, requeue=requeue, until=member.until if want == "open" else None
    )


def _ask(db: Connection, member: Member, want: Want, requeue: bool = False) -> Member:
    desired = _next(member, want, requeue)
    if member.posture and desired.model_copy(update={"number": member.posture.number}) == member.posture:
        return member
    claims.replicas_changed(db, member.node)
    return slurm.save(db, member, posture=desired, confirmed=False)


def follow_ledger(db: Connection, id: str, seen: ObservedState, earlier: ObservedState | None) -> None:
    """A restored store, a removed node and a reinstalled one each leave the store and the ledger at odds.

    `earlier` is the node's last word on the same stream.
    """
    member, first = slurm.member(db, id), earlier is None
    if member is None and not (first and seen.slurm_has_it):
        return
    # Only a take-back frees the ledger, so a node that is no member becomes one for as long as that takes.
    member = member or Member(node=id, leaving=True)
    if member.phase == "llmgw":
        # A report that only repeats it may have been overtaken by the node's confirmation.
        if not seen.slurm_has_it or (earlier and earlier.slurm_has_it and member.posture):
            return
        member = take_from_slurm(db, SYSTEM, member)
    if member.posture and seen.number is not None:
        # The node refuses a lower number for ever, and would never hear again of a posture that it has lost.
        lost = first and member.confirmed and member.may_have_jobs and seen.number < member.posture.number
        if lost or seen.number > member.posture.number:
            number = max(seen.number, member.posture.number) + 1
            slurm.save(
                db, member, posture=member.posture.model_copy(update={"number": number}), confirmed=False
            )


def confirm(db: Connection, confirmation: Confirmation) -> None:
    member = slurm.member(db, confirmation.node)
    if member and member.posture and member.posture.number == confirmation.number:
        slurm.save(db, member, confirmed=True)
        claims.replicas_changed(db, member.node)


def _obstacle(db: Connection, member: Member) -> str | None:
    """Why Slurm may start no job there just now."""
    settings, report = slurm.settings(db), slurm.report(db, member.node)
    if held := claim_in_the_way(
        fleet.Claim(each.owner, each.effect) for each in claims.on_node(db, member.node)
    ):
        return held
    if hardware := lines.obstacle(db, member):
        return hardware
    lacks_pyxis = settings.containers and not (report and report.containers)
    if lacks_pyxis and (settings.pyxis_loaded or member.phase == "lending"):
        return "it does not have pyxis yet"
    if member.phase == "lending" and not member.may_have_jobs and not (report and report.applied):
        return f"Slurm is not set up there yet{f' ({report.error})' if report and report.error else ''}"
    return None


def _starved(db: Connection, member: Member) -> str | None:
    """The room that a lend counted on can vanish while it waits."""
    for replica in () if member.force else replicas.on_node(db, member.node):
        model = models.get(db, replica.model)
        if (replica.stops_at or replica.blocked) and replica.phase == "serving" and model:
            staying = [
                r
                for r in replicas.of_model(db, model.name)
                if r.phase in replicas.ACTIVE and not (r.stops_at or r.blocked)
            ]
            if len(staying) < min(model.spec.keep_serving, model.wanted):
                return f"{model.name} would fall below the {model.spec.keep_serving} replicas that it must keep serving"
    return None


def _deadlines(db: Connection, member: Member) -> list[float]:
    others = [each.deadline for each in claims.on_node(db, member.node) if each.owner != OWNER]
    return [moment for moment in (member.deadline, *others) if moment is not None]


def advance(db: Connection, id: str) -> HandoverIntent:
    """Takes every step that needs only the store, and says what the node must do for the next."""
    lines.follow(db, id)
    now, member = time.time(), slurm.member(db, id)
    if member and member.until and member.until <= now:
        member = reclaim_one(db, SYSTEM, note_command(db, member, "reclaim", SYSTEM, "its window ends"))
        events.record(db, SYSTEM, f"reclaiming {id} from Slurm: its window ends", node=id)
    if member and member.phase == "lending" and (starved := _starved(db, member)):
        member = slurm.save(db, reclaim_one(db, SYSTEM, member), refusal=starved)
    if member and member.phase != "llmgw":
        _move_on(db, member, requeue=any(moment <= now for moment in _deadlines(db, member)))
    member, generation = slurm.member(db, id), operations.acknowledge(db, handover_ref(id).id)
    if member is None:
        return HandoverIntent(generation=generation, words=f"{id} is not one of Slurm's nodes", ended=True)
    coming = [moment for moment in (member.until, *_deadlines(db, member)) if moment and moment > now]
    desired = None if member.confirmed else member.posture
    facts = {"Last asked by": member.asked_by, "Reason": member.reason}
    if member.phase in ("lending", "lent"):
        facts["To take it back"] = f"`llmgw ctl slurm reclaim {id}`, or the signal `reclaim`"
    else:
        facts["To lend it"] = f"`llmgw ctl slurm lend {id}`, or the signal `lend`"
    return HandoverIntent(
        generation=generation,
        words=in_words(db, member),
        due=min(coming, default=None),
        posture=desired,
        facts=facts,
    )


def _move_on(db: Connection, member: Member, *, requeue: bool) -> None:
    if member.phase == "reclaiming":
        if member.confirmed or _ask(db, member, "ours", requeue).confirmed:
            _back(db, member, member.refusal)
            events.record(db, SYSTEM, f"{member.node} is back from Slurm", node=member.node)
    elif _obstacle(db, member):
        if member.may_have_jobs:
            _ask(db, member, "closed", requeue)
    elif not replicas.on_node(db, member.node):
        member = _ask(db, member, "open")
        if member.confirmed and member.phase == "lending":
            slurm.save(db, member, phase="lent")
            claims.put(db, claim(member.node, SYSTEM, "cordon"))
            events.record(db, SYSTEM, f"{member.node} is lent to Slurm", node=member.node)


def stops_by(db: Connection, member: Member) -> float | None:
    held = claims.get(db, member.node, OWNER)
    if member.phase == "lending" and held:
        return min((moment for moment in (held.grace_ends, held.deadline) if moment), default=None)
    return min(_deadlines(db, member), default=None) if member.phase == "reclaiming" else None


def in_words(db: Connection, member: Member) -> str:
    seen, when = observed_state(db, member.node), stops_by(db, member)
    node = nodes.get(db, member.node)
    waits = seen.waiting if node and node.presence == "here" else "it is not being heard from"
    if member.phase != "llmgw":
        waits = waits.removeprefix(f"{count_jobs(seen.jobs)} still running").removeprefix(", and ")
    aside = f"; {waits}" if waits else ""
    if member.phase == "llmgw":
        return f"not lent: {member.refusal}" if member.refusal else f"llmgw has it{aside}"
    if member.phase == "reclaiming":
        requeue = f", requeued at {format_moment(when)}" if when and seen.jobs else ""
        return (
            f"being taken back: {count_jobs(seen.jobs)} still running{requeue}{aside}"
            if seen.jobs != 0
            else f"being taken back{aside}"
        )
    obstacle = _obstacle(db, member)
    if member.phase == "lent":
        until = f" until {format_moment(member.until)}" if member.until else ""
        closed = f"; takes no more, since {obstacle}" if obstacle else ""
        return f"lent{until}, running {count_jobs(seen.jobs)}{closed}{aside}"
    if left := replicas.on_node(db, member.node):
        words = f"being lent: {len(left)} replica{'s' * (len(left) > 1)} left"
        if blocked := [replica for replica in left if replica.blocked]:
            words += f"; it waits for {blocked[0].id}: {blocked[0].leaving}"
        if stops := [replica.stops_at for replica in left if replica.stops_at]:
            words += f"; one with nowhere to go is stopped at {format_moment(min(stops))}"
        return words
    return f"being lent: {obstacle or 'resuming it in Slurm'}{aside}"
