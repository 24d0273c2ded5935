"""Each node's line in Slurm's files: its CPUs, memory and GPUs.

slurmctld aborts a node's GPU jobs when it starts with other GPUs for that node. So the line is stored, and follows
the node's reports only while the node is empty.
"""

from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.control.slurm import uids
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.slurm import SlurmSettings, handover_ref
from llmgw.proto.slurm_node import Gres, SlurmReport
from llmgw.proto.slurm_node import Member as Line
from llmgw.slurm import conf, versions
from llmgw.store import nodes, operations, slurm
from llmgw.store.slurm import Member

NO_CGROUPS = "Slurm's cgroup plugins do not work there, and with it Slurm would confine no job on any node"


def reported(node: nodes.Node | None, report: SlurmReport | None) -> Line | None:
    if node is None or report is None or report.hardware is None:
        return None
    usable = [gpu for gpu in node.machine.gpus if not gpu.unusable]
    gpus = [Gres(minor=gpu.minor, gpu_class=gpu.gpu_class) for gpu in usable if gpu.minor is not None]
    return Line(name=node.id, address=node.machine.address, hardware=report.hardware, gpus=gpus)


def in_force(member: Member, node: nodes.Node | None, report: SlurmReport | None) -> Line | None:
    """The address is always the newest: jobs survive its change, and would be cut off without it."""
    now = reported(node, report)
    if now is None or member.line is None:
        return now
    return member.line.model_copy(update={"address": now.address})


def _differ(old: Line, new: Line) -> bool:
    """As Slurm would see it. A few megabytes less after a kernel's update make no difference."""
    old = old.model_copy(update={"address": new.address})
    return (conf.node_line(old), conf.gres_lines(old)) != (conf.node_line(new), conf.gres_lines(new))


def ends_confinement(member: Member, line: Line, members: Mapping[str, Member]) -> bool:
    """Slurm confines jobs on every node or on none, so a node without cgroups is kept out of a confined cluster."""
    # One that is in Slurm's files without them stays there. A node that 0.1.0 lent has no stored line.
    was_in = not member.line.hardware.cgroups if member.line else member.posture is not None
    if line.hardware.cgroups or was_in:
        return False
    others = [each.line for each in members.values() if each.line and each.node != member.node]
    return bool(others) and all(each.hardware.cgroups for each in others)


def _lacks_cgroups(db: Connection, id: str) -> bool:
    member, line = slurm.member(db, id), reported(nodes.get(db, id), slurm.report(db, id))
    if member is None or line is None or line.hardware.cgroups:
        return False
    if member.line and not member.line.hardware.cgroups:
        return False
    return ends_confinement(member, line, slurm.members(db))


def has_old_agent(report: SlurmReport | None) -> bool:
    return report is not None and report.hardware is not None and report.key_number is None


def mismatch(
    settings: SlurmSettings, report: SlurmReport | None, controllers: SlurmReport | None
) -> str | None:
    """Why the machine with this report cannot work with the controller."""
    if settings.existing or not (report and report.hardware and controllers and controllers.hardware):
        return None
    if settings.site and has_old_agent(report):
        return "its agent is too old to write the site's settings; run `llmgw node upgrade`"
    return versions.mismatch(report.hardware.version, controllers.hardware.version)


def _mismatch(db: Connection, id: str) -> str | None:
    settings = slurm.settings(db)
    return mismatch(settings, slurm.report(db, id), slurm.report(db, settings.controller or ""))


def is_in_files(member: Member) -> bool:
    """It then stays there whatever its Slurm becomes, because Slurm fails the jobs that name a node that is gone."""
    return member.line is not None or member.posture is not None


def follow_controller(db: Connection, *, first: bool) -> None:
    """Call it when the controller has another Slurm. Before its `first` report there were no files."""
    for member in slurm.members(db).values():
        if first and member.posture is None and _mismatch(db, member.node):
            slurm.save(db, member, line=None)
        else:
            operations.request(db, handover_ref(member.node))


def _reported(db: Connection, id: str) -> Line | None:
    """None also for a line that Slurm must not be given."""
    if slurm.settings(db).existing or _mismatch(db, id) or _lacks_cgroups(db, id):
        return None
    return reported(nodes.get(db, id), slurm.report(db, id))


def _is_empty(db: Connection, member: Member) -> bool:
    """It has no job, and Slurm starts none there."""
    if member.posture is None or not member.may_have_jobs:
        return True
    report = slurm.report(db, member.node)
    seen = report.tenancy if report else None
    closed = member.posture.want != "open" and member.confirmed
    return closed and seen is not None and seen.jobs == 0 and seen.is_drained


def remember(db: Connection, id: str) -> None:
    """Call it before a report is stored. A node that 0.1.0 lent has no stored line."""
    member = slurm.member(db, id)
    if member and member.line is None and (line := _reported(db, id)):
        slurm.save(db, member, line=line)


def to_take_up(db: Connection, member: Member) -> Line | None:
    """The node's newest line, if that is not the stored one and the change would cost no job."""
    line = _reported(db, member.node)
    if line is None or line == member.line:
        return None
    return line if member.line is None or _is_empty(db, member) else None


def take_up(db: Connection, id: str) -> None:
    member = slurm.member(db, id)
    if member is None or (line := to_take_up(db, member)) is None:
        return
    if member.line is None:
        slurm.save(db, member, line=line)
    else:
        slurm.save(db, member, line=line, line_pending=member.line_pending or _differ(member.line, line))
        operations.request(db, SLURM_CLUSTER)


def uid_trouble(db: Connection, settings: SlurmSettings, report: SlurmReport | None) -> str | None:
    """Why an account's job might run as somebody else on the machine with this report."""
    if settings.users != "llmgw":
        return None
    return uids.unchecked(db) if has_old_agent(report) else uids.clash(db, report)


def why_unfit(db: Connection, id: str) -> str | None:
    """Why the node cannot be lent as it is."""
    node, settings = nodes.get(db, id), slurm.settings(db)
    if node is None or settings.existing:
        return None
    if why := _mismatch(db, id) or uid_trouble(db, settings, slurm.report(db, id)):
        return why
    if _lacks_cgroups(db, id):
        return NO_CGROUPS
    # Slurm numbers a job's GPUs by their place in gres.conf, so it would point jobs at one that is left out.
    has_devices = any(gpu.minor is not None for gpu in node.machine.gpus)
    for gpu in node.machine.gpus:
        if gpu.unusable:
            return f"its GPU {gpu.index} is unusable, and Slurm would point jobs at it: {gpu.unusable}"
        if gpu.minor is None and has_devices:
            return f"its GPU {gpu.index} has no device number in nvidia-smi, and Slurm would point jobs at it"
    return None


def obstacle(db: Connection, member: Member) -> str | None:
    """Why the node's hardware keeps new jobs out."""
    if unfit := why_unfit(db, member.node):
        return unfit
    line = _reported(db, member.node)
    if line and member.line and _differ(member.line, line):
        return "its hardware has changed, which Slurm is told once the node is empty"
    return "Slurm has yet to take up its changed hardware" if member.line_pending else None
