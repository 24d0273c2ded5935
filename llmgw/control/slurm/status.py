"""`ctl slurm status`, and Slurm's operations as their followers see them."""

from typing import Literal

from sqlalchemy import Connection

from llmgw.control.jobs import observed_state
from llmgw.control.slurm import handover_status, lines, queue
from llmgw.control.slurm.auto import settings as auto
from llmgw.control.slurm.snapshot import ClusterSnapshot, machines_of
from llmgw.control.slurm.summary import describe, describe_key_wait
from llmgw.proto.slurm import MachineStatus, NodeStatus, Phase, SlurmStatus
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.views import OperationState
from llmgw.store import replicas, slurm


def _machine(snapshot: ClusterSnapshot, id: str, detail: str) -> MachineStatus:
    report = snapshot.reports.get(id) or SlurmReport()
    error, notes = snapshot.incompatible.get(id, report.error), list(report.notes)
    if id in snapshot.mismatches and id not in snapshot.members:
        notes.append(f"Slurm's commands fail there: {snapshot.mismatches[id]}")
    lacks_cgroups = id in snapshot.members and report.hardware and not report.hardware.cgroups
    if lacks_cgroups and snapshot.in_files and not snapshot.unconfined_by and not error:
        notes.append(f"it cannot be lent: {lines.NO_CGROUPS}")
    own = {"node": id, "detail": detail, "error": error, "notes": notes}
    return MachineStatus.model_validate(report.model_dump() | own)


def phase_of(snapshot: ClusterSnapshot, member: slurm.Member) -> Phase | Literal["unknown"]:
    return member.phase if member.node in snapshot.reports or member.phase == "lending" else "unknown"


def _node(db: Connection, snapshot: ClusterSnapshot, member: slurm.Member) -> NodeStatus:
    seen, phase = observed_state(db, member.node), phase_of(snapshot, member)
    detail = "waiting for its first report" if phase == "unknown" else handover_status.describe(db, member)
    return NodeStatus(
        **dict(_machine(snapshot, member.node, detail)),
        phase=phase,
        stops_by=handover_status.stops_by(db, member),
        connected=seen.connected,
        replicas=len(replicas.on_node(db, member.node)),
        jobs=seen.jobs,
        slurm_state=seen.state,
    )


def status(db: Connection) -> SlurmStatus:
    snapshot = ClusterSnapshot.read(db)
    settings = snapshot.settings
    ready = (
        settings.pyxis_loaded and snapshot.all_have_containers and settings.controller not in snapshot.behind
    )
    others = [id for id in snapshot.machines if id not in snapshot.members]
    jobs = queue.read(db, snapshot)
    return SlurmStatus(
        enabled=settings.controller is not None,
        controller=settings.controller,
        existing=settings.existing,
        cluster=settings.cluster,
        partition=settings.partition,
        shared=settings.shared,
        users=settings.users,
        waiting=snapshot.waiting,
        containers="off" if not settings.containers else "ready" if ready else "installing",
        detail=describe(snapshot),
        key_waits_for=snapshot.key_waits_for,
        incompatible=snapshot.incompatible,
        unconfined_by=snapshot.unconfined_by,
        pending_jobs=None if jobs.error else jobs.pending,
        pending_gpus=None if jobs.error else sum(each.count * each.gpus for each in jobs.waiting),
        auto=auto.status(db),
        nodes=[_node(db, snapshot, member) for member in snapshot.members.values()],
        machines=[
            _machine(snapshot, id, "controller" if id == settings.controller else "file server")
            for id in others
        ],
    )


def errors(db: Connection) -> dict[str, str]:
    """What needs attention, by machine."""
    settings, reports = slurm.settings(db), slurm.reports(db)
    found = {id: report.error for id, report in reports.items() if report.error}
    members = slurm.member_ids(db)
    for id in machines_of(settings, members):
        if why := lines.uid_trouble(db, settings, reports.get(id)):
            found[id] = f"{id} {'cannot run jobs' if id in members else 'mixes up users'}: {why}"
    for id in members:
        if why := lines.mismatch(settings, reports.get(id), reports.get(settings.controller or "")):
            found[id] = f"{id} cannot run jobs: {why}"
    if settings.key_due:
        for id, why in ClusterSnapshot.read(db, with_users=False).key_waits_for.items():
            found[id] = describe_key_wait(id, why)
    return found


def why_lending_is_blind(db: Connection) -> str:
    """Empty unless nodes are lent by demand and the queue is unread."""
    return queue.read(db).error if slurm.settings(db).auto else ""


def spoil_confinement(db: Connection) -> list[str]:
    """The nodes for whose sake jobs are unconfined on others, which could confine them."""
    members = {} if slurm.settings(db).existing else slurm.members(db)
    able = {id: member.line.hardware.cgroups for id, member in members.items() if member.line}
    return [id for id in able if not able[id]] if any(able.values()) else []


def of_cluster(db: Connection) -> tuple[OperationState, str]:
    snapshot = ClusterSnapshot.read(db)
    if snapshot.settings.site_refusal:
        return "failed", snapshot.settings.site_refusal
    # A machine's trouble with its setup stops no take-back, and the site's settings may be what mends it.
    if snapshot.errors and not snapshot.leaving and not snapshot.settings.site_proposal:
        return (
            "failed",
            f"{describe(snapshot)}\nllmgw keeps trying; `llmgw ctl slurm status` shows how that goes.",
        )
    if snapshot.busy:
        return "running", describe(snapshot)
    left_out = [id for id in snapshot.settings.added if id in snapshot.incompatible]
    if left_out:
        remove = f"`llmgw ctl slurm nodes remove {' '.join(left_out[:5])}`"
        return "failed", f"{describe(snapshot)}\nThe other nodes work. To do without, run {remove}."
    return "done", describe(snapshot)


def of_handover(db: Connection, id: str) -> tuple[OperationState, str]:
    """The workflow lasts as long as the membership. Whoever follows it waits only for the phase to settle."""
    member = slurm.member(db, id)
    if member is None:
        return "done", f"{id} is not one of Slurm's nodes"
    settled: OperationState = "failed" if member.refusal else "done"
    return settled if member.phase in ("llmgw", "lent") else "running", handover_status.describe(db, member)
