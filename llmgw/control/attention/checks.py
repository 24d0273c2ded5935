"""The list itself: every check, in the order in which problems of one severity are shown."""

from collections.abc import Callable, Iterator
from shlex import quote

from sqlalchemy import Connection

from llmgw.control.attention import (
    budgets,
    control_plane,
    gpus,
    machines,
    maintenance,
    serving,
    snapshot,
    sso,
)
from llmgw.control.attention.problem import Problem, Remedy
from llmgw.control.attention.snapshot import Snapshot
from llmgw.control.cluster import Cluster


def _restore(seen: Snapshot) -> Iterator[Problem]:
    if seen.restore.waiting:
        yield Problem(
            kind="restore_waiting",
            severity="critical",
            about="restore",
            names=["restore"],
            title="not confirmed",
            detail=seen.restore.summary,
            advice="run `sudo llmgw server confirm-restore`",
            remedy=Remedy("confirm-restore"),
        )


def _operations(seen: Snapshot) -> Iterator[Problem]:
    for each in seen.operations:
        failed = each.shown_state == "failed"
        if failed or (each.state == "running" and each.question):
            yield Problem(
                kind="operation_failed" if failed else "operation_asks",
                severity="warning",
                about="operation",
                names=[each.id],
                title="failed" if failed else "waits for an answer",
                detail=each.step.partition("\n")[0],
                advice=f"see `llmgw ctl operations {quote(each.id)}`",
            )


_CHECKS: tuple[Callable[[Snapshot], Iterator[Problem]], ...] = (
    _restore,
    control_plane.temporal,
    serving.gateways,
    serving.requests,
    serving.models,
    maintenance.last_replicas,
    serving.weights,
    machines.nodes,
    machines.kept_out,
    gpus.faults,
    maintenance.blocked_drains,
    maintenance.holds,
    maintenance.locations,
    maintenance.power,
    machines.engines,
    machines.slurm,
    budgets.groups,
    control_plane.certificates,
    control_plane.receivers,
    sso.issuer,
    sso.people,
    _operations,
)


def problems(seen: Snapshot) -> list[Problem]:
    """Worst first."""
    found = [problem for check in _CHECKS for problem in check(seen)]
    return sorted(found, key=lambda problem: problem.severity != "critical")


def listing(db: Connection, cluster: Cluster) -> list[Problem]:
    return problems(snapshot.read(db, cluster))
