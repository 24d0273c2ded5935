"""Where a node's handover stands: as fields for `SlurmHandover`, and in words for people. It only reads."""

import time

from sqlalchemy import Connection

from llmgw.control.jobs import count_jobs, observed_state
from llmgw.control.slurm import lines
from llmgw.control.slurm.handover import jobs_end_by
from llmgw.proto import fleet
from llmgw.proto.slurm import OWNER
from llmgw.proto.slurm_calls import HandoverStatus
from llmgw.slurm.lending import claim_in_the_way
from llmgw.store import claims, models, nodes, replicas, slurm
from llmgw.store.slurm import Member
from llmgw.util.readable import count, format_moment


def read(db: Connection, id: str, generation: int = 0) -> HandoverStatus:
    now, member = time.time(), slurm.member(db, id)
    if member is None:
        return HandoverStatus(generation=generation, words=f"{id} is not one of Slurm's nodes", ended=True)
    deadlines = _deadlines(db, member)
    return HandoverStatus(
        generation=generation,
        words=describe(db, member),
        facts=_facts(member),
        read_at=now,
        due=min((moment for moment in (member.until, *deadlines) if moment and moment > now), default=None),
        phase=member.phase,
        desired=member.posture,
        confirmed=member.confirmed,
        under_way=_is_under_way(db, member),
        may_have_jobs=member.may_have_jobs,
        replicas=len(replicas.on_node(db, id)),
        obstacle=_obstacle(db, member) if member.phase in ("lending", "lent") else None,
        starves=_starved(db, member) if member.phase == "lending" and not member.by_demand else None,
        until=jobs_end_by(db, member),
        window_ended=member.until is not None and member.until <= now,
        past_deadline=any(moment <= now for moment in deadlines),
        cancels=not member.spares_jobs or any(moment <= now for moment in _others_deadlines(db, member)),
        new_hardware=lines.to_take_up(db, member) is not None,
    )


def _is_under_way(db: Connection, member: Member) -> bool:
    if member.confirmed or member.posture is None:
        return False
    report = slurm.report(db, member.node)
    seen = report.tenancy if report else None
    return seen is not None and seen.number == member.posture.number != seen.met


def _facts(member: Member) -> dict[str, str]:
    id = member.node
    facts = {"Phase": member.phase, "Last asked by": member.asked_by, "Reason": member.reason}
    if member.phase in ("lending", "lent"):
        return facts | {"To take it back": f"`llmgw ctl slurm reclaim {id}`, or the signal `reclaim`"}
    return facts | {"To lend it": f"`llmgw ctl slurm lend {id}`, or the signal `lend`"}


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
    is_set_up = report and (report.applied or report.postponed)
    if member.phase == "lending" and not member.may_have_jobs and not is_set_up:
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


def _others_deadlines(db: Connection, member: Member) -> list[float]:
    """Of holds and drains."""
    others = [each for each in claims.on_node(db, member.node) if each.owner != OWNER]
    return [each.deadline for each in others if each.deadline is not None]


def _deadlines(db: Connection, member: Member) -> list[float]:
    own = [] if member.deadline is None else [member.deadline]
    return own + _others_deadlines(db, member)


def stops_by(db: Connection, member: Member) -> float | None:
    held = claims.get(db, member.node, OWNER)
    if member.phase == "lending" and held:
        return min((moment for moment in (held.grace_ends, held.deadline) if moment), default=None)
    return min(_deadlines(db, member), default=None) if member.phase == "reclaiming" else None


def describe(db: Connection, member: Member) -> str:
    observed, node = observed_state(db, member.node), nodes.get(db, member.node)
    silent = node is None or node.presence != "here"
    waiting = "it is not being heard from" if silent else observed.waiting
    match member.phase:
        case "llmgw" if member.refusal:
            parts = [f"not lent: {member.refusal}"]
        case "llmgw":
            kept = member.kept and slurm.settings(db).auto is not None
            parts = [
                "llmgw has it",
                "reclaimed by an operator, so not lent by demand" if kept else "",
                waiting,
            ]
        case "lending" if left := replicas.on_node(db, member.node):
            parts = _replicas_left(left)
        case "lending":
            parts = [f"being lent: {_obstacle(db, member) or 'resuming it in Slurm'}", waiting]
        case "lent":
            until = f" until {format_moment(member.until)}" if member.until else ""
            obstacle = _obstacle(db, member)
            closed = f"takes no more, since {obstacle}" if obstacle else ""
            by_demand = " by demand" if member.by_demand else ""
            parts = [f"lent{by_demand}{until}, running {count_jobs(observed.jobs)}", closed, waiting]
        case "reclaiming" if observed.jobs == 0:
            parts = ["being taken back", waiting]
        case "reclaiming":
            # A node that waits for jobs says so itself, with whatever else is in its way.
            running = observed.waiting or f"{count_jobs(observed.jobs)} still running"
            parts = [f"being taken back: {running}", waiting if silent else ""]
            if observed.jobs and (when := stops_by(db, member)):
                parts.append(f"jobs are requeued at {format_moment(when)}")
    return "; ".join(part for part in parts if part)


def _replicas_left(left: list[replicas.Replica]) -> list[str]:
    parts = [f"being lent: {count(len(left), 'replica')} left"]
    if blocked := [replica for replica in left if replica.blocked]:
        parts.append(f"it waits for {blocked[0].id}: {blocked[0].leaving}")
    if stops := [replica.stops_at for replica in left if replica.stops_at]:
        parts.append(f"one with nowhere to go is stopped at {format_moment(min(stops))}")
    return parts
