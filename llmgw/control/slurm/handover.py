"""A node's phase between llmgw and Slurm, and the commands and reports that take it back.

The store's claim keeps replicas off from the first moment of a lend until the node has confirmed that the last
job is gone. `SlurmHandover` takes the steps in between, which are in `handover_steps`.
"""

import time
from collections.abc import Collection
from typing import Literal

from sqlalchemy import Connection

from llmgw.control.events import because, terms
from llmgw.control.slurm import munge_key
from llmgw.proto import fleet
from llmgw.proto.facility import domains_of
from llmgw.proto.slurm import OWNER, Phase, ReclaimRequest, SlurmSettings, Started, handover_ref
from llmgw.proto.slurm_node import DesiredState, ObservedState, Want
from llmgw.slurm import phases
from llmgw.store import bookings, claims, events, intent_times, labels, nodes, operations, signals, slurm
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


def require_all(db: Connection, ids: Collection[str]) -> dict[str, Member]:
    """In the order of `ids`."""
    found = slurm.members(db, ids)
    return {id: found.get(id) or require(db, id) for id in ids}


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


def entered(member: Member, phase: Phase, **changes: object) -> Member:
    """The only way in which a phase changes."""
    phases.check(member.node, member.phase, phase)
    if phase != "reclaiming":
        changes["spares_jobs"] = False
    if phase == "llmgw":
        changes["by_demand"] = False
    return member.model_copy(update={"phase": phase, **changes})


def enter(db: Connection, author: str, member: Member, phase: Phase, **changes: object) -> Member:
    changed = entered(member, phase, **changes)
    slurm.save_all(db, [(member, changed)], author)
    return changed


def reclaim(db: Connection, author: str, request: ReclaimRequest, at: float | None = None) -> Started:
    """An operator's. A node that llmgw has already gets no operation."""
    now, found = time.time(), require_all(db, request.nodes)
    by_demand_is_on = slurm.settings(db).auto is not None
    intent_times.stamp_all(db, [handover_ref(id).id for id in found], at or now)
    members, started, entries = [], [], []
    for id, member in found.items():
        changes: dict[str, object] = {}
        if by_demand_is_on and not member.kept:
            entries.append(events.Entry(f"{id} is no longer lent by demand", [id]))
            changes["kept"] = True
        if member.phase != "llmgw":
            changes |= {"by_demand": False, "spares_jobs": member.spares_jobs and request.deadline is None}
            changes |= {"asked_by": author, "reason": request.reason}
            what = f"reclaiming {id} from Slurm{terms(deadline=request.deadline)}{because(request.reason)}"
            entries.append(events.Entry(what, [id]))
            started.append(handover_ref(id))
        members.append(member.model_copy(update=changes))
    events.record_many(db, author, entries)
    reclaim_all(db, author, members, None if request.deadline is None else now + request.deadline)
    signals.send_all(db, started, "reclaim", author, request.reason)
    return Started(operations=[ref.id for ref in started])


def note_command(db: Connection, member: Member, name: str, author: str, reason: str) -> Member:
    """Keeps who asked and why, and sends the node's workflow the signal `name`."""
    member = slurm.save(db, member, author, asked_by=author, reason=reason)
    signals.send(db, handover_ref(member.node), name, author, reason)
    return member


def reclaim_one(db: Connection, author: str, member: Member, deadline: float | None = None) -> Member:
    return reclaim_all(db, author, [member], deadline)[0]


def reclaim_all(
    db: Connection, author: str, members: list[Member], deadline: float | None = None
) -> list[Member]:
    idle, busy = [], []
    for member in members:
        if member.phase != "lent" and not member.may_have_jobs:
            idle.append(member)
        else:
            # Taking a node back early does not let its jobs run past their window.
            busy.append(member.model_copy(update={"deadline": deadline or member.deadline or member.until}))
    return return_to_llmgw(db, author, idle) + take_from_slurm(db, author, busy)


def take_from_slurm(db: Connection, author: str, members: list[Member]) -> list[Member]:
    claims.put(db, *(claim(member.node, author, "cordon") for member in members))
    taken = []
    for member in members:
        changes: dict[str, object] = {"until": None, "refusal": ""}
        if member.posture is None or member.posture.want != "ours" or member.confirmed:
            changes |= {"posture": DesiredState(want="ours", number=_next_number(member)), "confirmed": False}
        taken.append(entered(member, "reclaiming", **changes))
    slurm.save_all(db, list(zip(members, taken, strict=True)), author)
    return taken


def return_to_llmgw(db: Connection, author: str, members: list[Member], refusal: str = "") -> list[Member]:
    claims.lift_all(db, [member.node for member in members], OWNER)
    back = [
        entered(each, "llmgw", until=None, deadline=None, force=False, refusal=refusal) for each in members
    ]
    slurm.save_all(db, [pair for pair in zip(members, back, strict=True) if not pair[0].leaving], author)
    if leaving := [member.node for member in members if member.leaving]:
        operations.request_all(db, [handover_ref(id) for id in leaving], author)
        slurm.drop(db, *leaving)
        munge_key.left(db, *leaving)
    return back


def jobs_end_by(db: Connection, member: Member) -> float | None:
    """The end of the node's window, or the time by which a booked hold must have it empty."""
    ends = [member.until] if member.until else []
    booked = {each.domain: each.at for each in bookings.every(db) if each.phase == "booked" and each.drain}
    if booked and (node := nodes.get(db, member.node)):
        lies_in = domains_of(labels.merged(node.machine.labels, labels.of_node(db, node.id)))
        ends += [at for domain, at in booked.items() if at and domain in lies_in]
    return min(ends, default=None)


def _next_number(member: Member) -> int:
    """From the clock, so that it still rises for a node that left Slurm and came back."""
    return max(int(time.time() * 1000), member.posture.number + 1 if member.posture else 0)


def set_desired_state(
    db: Connection, member: Member, want: Want, requeue: bool = False, cancels: bool = True
) -> Member:
    number = _next_number(member)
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
        (member,) = take_from_slurm(db, SYSTEM, [member])
    if member.posture and seen.number is not None:
        # The node refuses a lower number for ever, and would never hear again of a desired state that it has lost.
        lost = first and member.confirmed and member.may_have_jobs and seen.number < member.posture.number
        if lost or seen.number > member.posture.number:
            number = max(seen.number, member.posture.number) + 1
            slurm.save(
                db, member, posture=member.posture.model_copy(update={"number": number}), confirmed=False
            )
