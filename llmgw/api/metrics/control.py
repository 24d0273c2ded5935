"""What needs attention, Slurm, operations and certificates."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from sqlalchemy import Connection

from llmgw.api.metrics.families import counter, gauge, single, single_counter, tally
from llmgw.control.attention import checks
from llmgw.control.attention.snapshot import Snapshot
from llmgw.control.slurm import queue, status
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.slurm import Phase
from llmgw.proto.views import ProblemKind, Severity
from llmgw.store import failures, gpu_history, offers, operations, slurm

ENDING_KINDS = (
    "Replica",
    "InstallEngine",
    "OnboardNode",
    "RemoveNode",
    "AcceptGpus",
    "StageWeights",
    "DrainNode",
    "MaintainNode",
    "RollNodes",
    "HoldDomain",
    "UpgradeNodes",
)
"""Counted from zero, or `increase` would miss the first failure."""


def measure(db: Connection, seen: Snapshot) -> Iterator[Metric]:
    yield _problems(seen)
    yield from _slurm(db)
    failed = dict.fromkeys(ENDING_KINDS, 0) | failures.by_kind(db)
    yield counter("operation_failures", "Operations that failed.", "kind", failed)
    fetched = "What nodes have fetched of weights, packages and releases. It rises when a transfer ends."
    yield counter("fetched_bytes", fetched, "source", offers.received(db))
    unseen = operations.count_unseen(db)
    yield single("operations_waiting", "Operations whose latest change no workflow has taken up yet.", unseen)
    yield single("restore_waiting", "1 while a restore waits to be confirmed.", int(seen.restore.waiting))
    yield gauge(
        "certificate_expiry_timestamp_seconds",
        "When the first certificate of each role ends.",
        "role",
        {"authority": seen.authority_ends}
        | {role: min(ends.values()) for role, ends in seen.certificates.items()},
    )


def _problems(seen: Snapshot) -> Metric:
    found = ((each.severity, each.kind) for each in checks.problems(seen) for _ in each.names)
    counts = tally(found, get_args(Severity), get_args(ProblemKind))
    return gauge("problems", "What needs attention. Each node counts by itself.", "severity kind", counts)


def _slurm(db: Connection) -> Iterator[Metric]:
    snapshot = None
    if slurm.settings(db).controller:
        # Only an error needs the users: it counts if it is about the setup in force.
        any_error = any(report.error for report in slurm.reports(db).values())
        snapshot = ClusterSnapshot.read(db, with_users=any_error)
    phases = [(status.phase_of(snapshot, each),) for each in snapshot.members.values()] if snapshot else []
    yield gauge("slurm_nodes", "Slurm's nodes.", "phase", tally(phases, (*get_args(Phase), "unknown")))
    errors = len(snapshot.errors) + len(snapshot.key_waits_for) if snapshot else 0
    yield single("slurm_errors", "What keeps Slurm from being set up, or its key from changing.", errors)
    pending = gpus = None
    if snapshot and not (jobs := queue.read(db, snapshot)).error:
        pending, gpus = jobs.pending, sum(each.count * each.gpus for each in jobs.waiting)
    yield single("slurm_pending_jobs", "Jobs that wait in Slurm's queue.", pending)
    yield single("slurm_pending_gpus", "What the jobs that wait only for nodes ask for.", gpus)
    lent = gpu_history.lent_gpu_seconds(db)
    yield single_counter("slurm_lent_gpu_seconds", "The time that Slurm has had each GPU.", lent)
    yield single_counter("slurm_requeues", "Jobs that were requeued to take a node back.", queue.requeues(db))
