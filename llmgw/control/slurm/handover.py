"""A node's phase between llmgw and Slurm, and the commands and reports that take it back.

The store's claim keeps replicas off from the first moment of a lend until the node has confirmed that the last
job is gone. `SlurmHandover` takes the steps in between, which are in `handover_steps`.
"""

import time
from typing import Literal

from sqlalchemy import Connection

from llmgw.control.events import because, terms
from llmgw.control.slurm import munge_key
from llmgw.proto import fleet
from llmgw.proto.facility import domains_of
from llmgw.proto.slurm import OWNER, Phase, ReclaimRequest, SlurmSettings, Started, handover_ref
from llmgw.proto.slurm_node import DesiredState, ObservedState, Want
from llmgw.slurm import phases
from llmgw.store import bookings, claims, events, intent_times, labels, nodes, signals, slurm
from llmgw.store.claims import Claim
from llmgw.store.operations import SYSTEM
from llmgw.store.slurm import Member
from llmgw.util.errors import NotFound, Refused, did_you_mean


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


def enter(db: Connection, author: str, member: Member, phase: Phase, **changes: object) -> Member:
    """The only way in which a phase changes."""
    phases.check(member.node, member.phase, phase)
    if phase != "reclaiming":
        changes["spares_jobs"] = False
    if phase == "llmgw":
        changes["by_demand"] = False
    return slurm.save(db, member, author, phase=phase, **changes)


def reclaim(db: Connection, author: str, request: ReclaimRequest, at: float | None = None) -> Started:
    """An operator's. A node that llmgw has already gets no operation."""
    now, started = time.time(), []
    by_demand_is_on = slurm.settings(db).auto is not None
    for id in dict.fromkeys(request.nodes):
        intent_times.stamp(db, handover_ref(id).id, at or now)
        member = require(db, id)
        if by_demand_is_on and not member.kept:
            events.record(db, author, f"{id} is no longer lent by demand", node=id)
            member = slurm.save(db, member, author, kept=True)
        if member.phase != "llmgw":
            spares_jobs = member.spares_jobs and request.deadline is None
            member = slurm.save(db, member, author, by_demand=False, spares_jobs=spares_jobs)
            member = note_command(db, member, "reclaim", author, request.reason)
            what = f"reclaiming {id} from Slurm{terms(deadline=request.deadline)}{because(request.reason)}"
            events.record(db, author, what, node=id)
            started.append(handover_ref(id).id)
        reclaim_one(db, author, member, None if request.deadline is None else now + request.deadline)
    return Started(operations=started)


def note_command(db: Connection, member: Member, name: str, author: str, reason: str) -> Member:
    """Keeps who asked and why, and sends the node's workflow the signal `name`."""
    member = slurm.save(db, member, author, asked_by=author, reason=reason)
    signals.send(db, handover_ref(member.node), name, author, reason)
    return member


def reclaim_one(db: Connection, author: str, member: Member, deadline: float | None = None) -> Member:
    if member.phase != "lent" and not member.may_have_jobs:
        return return_to_llmgw(db, member)
    # Taking a node back early does not let its jobs run past their window.
    deadline = deadline or member.deadline or member.until
    return take_from_slurm(db, author, slurm.save(db, member, author, deadline=deadline))


def take_from_slurm(db: Connection, author: str, member: Member) -> Member:
    claims.put(db, claim(member.node, author, "cordon"))
    member = enter(db, author, member, "reclaiming", until=None, refusal="")
    if member.posture is None or member.posture.want != "ours" or member.confirmed:
        member = set_desired_state(db, member, "ours")
    return member


def return_to_llmgw(db: Connection, member: Member, refusal: str = "") -> Member:
    claims.lift(db, member.node, OWNER)
    member = enter(db, SYSTEM, member, "llmgw", until=None, deadline=None, force=False, refusal=refusal)
    if member.leaving:
        slurm.drop(db, member.node)
        munge_key.left(db, member.node)
    return member


def jobs_end_by(db: Connection, member: Member) -> float | None:
    """The end of the node's window, or the time by which a booked hold must have it empty."""
    ends = [member.until] if member.until else []
    booked = {each.domain: each.at for each in bookings.every(db) if each.phase == "booked" and each.drain}
    if booked and (node := nodes.get(db, member.node)):
        lies_in = domains_of(labels.merged(node.machine.labels, labels.of_node(db, node.id)))
        ends += [at for domain, at in booked.items() if at and domain in lies_in]
    return min(ends, default=None)


def set_desired_state(
    db: Connection, member: Member, want: Want, requeue: bool = False, cancels: bool = True
) -> Member:
    # From the clock, so that it still rises for a node that left Slurm and came back.
    number = max(int(time.time() * 1000), member.posture.number + 1 if member.posture else 0)
    until = jobs_end_by(db, member) if want == "open" else None
    desired = DesiredState(want=want, number=number, requeue=requeue, cancels=cancels, until=until)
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
        # The node refuses a lower number for ever, and would never hear again of a desired state that it has lost.
        lost = first and member.confirmed and member.may_have_jobs and seen.number < member.posture.number
        if lost or seen.number > member.posture.number:
            number = max(seen.number, member.posture.number) + 1
            slurm.save(
                db, member, posture=member.posture.model_copy(update={"number": number}), confirmed=False
            )
