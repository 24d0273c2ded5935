"""`ctl slurm status`, and Slurm's operations as their followers see them."""

from typing import Literal

from sqlalchemy import Connection

from llmgw.control.slurm import handover
from llmgw.control.slurm.orders import Picture
from llmgw.proto.slurm import MachineStatus, NodeStatus, Phase, SlurmStatus
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.views import OperationState
from llmgw.store import replicas, slurm


def _machine(picture: Picture, id: str, detail: str) -> MachineStatus:
    report = picture.reports.get(id) or SlurmReport()
    return MachineStatus.model_validate(report.model_dump() | {"node": id, "detail": detail})


def phase_of(picture: Picture, member: slurm.Member) -> Phase | Literal["unknown"]:
    return member.phase if member.node in picture.reports or member.phase == "lending" else "unknown"


def _node(db: Connection, picture: Picture, member: slurm.Member) -> NodeStatus:
    seen, phase = handover.tenancy(db, member.node), phase_of(picture, member)
    detail = "waiting for its first report" if phase == "unknown" else handover.in_words(db, member)
    return NodeStatus(
        **dict(_machine(picture, member.node, detail)),
        phase=phase,
        stops_by=handover.stops_by(db, member),
        connected=seen.connected,
        replicas=len(replicas.on_node(db, member.node)),
        jobs=seen.jobs,
        slurm_state=seen.state,
    )


def status(db: Connection) -> SlurmStatus:
    picture = Picture.read(db)
    settings = picture.settings
    ready = (
        settings.pyxis_loaded and picture.all_have_containers and settings.controller not in picture.behind
    )
    others = [id for id in picture.machines if id not in picture.members]
    return SlurmStatus(
        enabled=settings.controller is not None,
        controller=settings.controller,
        existing=settings.existing,
        cluster=settings.cluster,
        partition=settings.partition,
        shared=settings.shared,
        users=settings.users,
        waiting=picture.waiting,
        containers="off" if not settings.containers else "ready" if ready else "installing",
        detail=picture.in_words(),
        key_waits_for=picture.key_waits_for,
        nodes=[_node(db, picture, member) for member in picture.members.values()],
        machines=[
            _machine(picture, id, "controller" if id == settings.controller else "file server")
            for id in others
        ],
    )


def errors(db: Connection) -> dict[str, str]:
    """What needs attention, by machine."""
    found = {id: report.error for id, report in slurm.reports(db).items() if report.error}
    if slurm.settings(db).key_due:
        for id, why in Picture.read(db).key_waits_for.items():
            found[id] = f"a machine has left with the munge key, whose change waits for {id}: {why}"
    return found


def of_cluster(db: Connection) -> tuple[OperationState, str]:
    picture = Picture.read(db)
    # A machine's trouble with its orders stops no take-back.
    if picture.errors and not any(member.leaving for member in picture.members.values()):
        return (
            "failed",
            f"{picture.in_words()}\nllmgw keeps trying; `llmgw ctl slurm status` shows how that goes.",
        )
    return "running" if picture.busy else "done", picture.in_words()


def of_handover(db: Connection, id: str) -> tuple[OperationState, str]:
    """The workflow lasts as long as the membership. Whoever follows it waits only for the phase to settle."""
    member = slurm.member(db, id)
    if member is None:
        return "done", f"{id} is not one of Slurm's nodes"
    settled: OperationState = "failed" if member.refusal else "done"
    return settled if member.phase in ("llmgw", "lent") else "running", handover.in_words(db, member)
