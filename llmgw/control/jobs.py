"""What is known of Slurm's jobs on a node. Drains, holds and handovers all wait for them."""

from sqlalchemy import Connection

from llmgw.proto.slurm_node import ObservedState, SlurmReport
from llmgw.store import nodes, slurm
from llmgw.util.readable import count

_UNKNOWN = ObservedState()


def observed_state(db: Connection, id: str) -> ObservedState:
    """Nothing is known of a silent node's jobs."""
    node = nodes.get(db, id)
    return _observed(slurm.report(db, id) if node and node.presence == "here" else None)


def _observed(report: SlurmReport | None) -> ObservedState:
    return report.tenancy if report and report.tenancy else _UNKNOWN


def count_jobs(jobs: int | None) -> str:
    return "an unknown number of jobs" if jobs is None else count(jobs, "job")


def jobs_in_the_way(db: Connection, id: str) -> str | None:
    """None only when no job runs on the node and Slurm can start none."""
    member = slurm.member(db, id)
    return _in_the_way(member, observed_state(db, id)) if member else None


def with_jobs_in_the_way(db: Connection, ids: list[str]) -> list[str]:
    members = slurm.members(db, ids)
    reports = slurm.reports(db, nodes.known(db, members) - nodes.silent(db)) if members else {}
    return [id for id in ids if id in members and _in_the_way(members[id], _observed(reports.get(id)))]


def _in_the_way(member: slurm.Member, observed: ObservedState) -> str | None:
    desired = member.posture
    if observed.jobs or (observed.jobs is None and member.may_have_jobs):
        return f"Slurm has {count_jobs(observed.jobs)} there"
    if desired is None or not member.may_have_jobs:
        return None
    # Past a deadline the node shuts Slurm out by itself, and no controller need say that it is drained.
    shut = desired.requeue or observed.is_drained or observed.is_down
    return None if shut and desired.want != "open" and member.confirmed else "draining it in Slurm"
