"""The Temporal worker that runs every workflow, and the activities of the server."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import Interceptor, UnsandboxedWorkflowRunner, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from llmgw.activities.control.engines import Engines
from llmgw.activities.control.gpu_faults import GpuFaults
from llmgw.activities.control.joining import Joining
from llmgw.activities.control.maintenance import Maintenance
from llmgw.activities.control.onboard import Onboard
from llmgw.activities.control.operations import Bookkeeping, Planning
from llmgw.activities.control.removal import Removals
from llmgw.activities.control.replacing import Replacing
from llmgw.activities.control.replicas import Replicas
from llmgw.activities.control.rolls import Rolls
from llmgw.activities.control.slurm import Slurm
from llmgw.activities.control.staging import Staging
from llmgw.activities.control.turns import Turns
from llmgw.activities.control.upgrades import Upgrades
from llmgw.activities.support import activities_of
from llmgw.clients.temporal import keep_working
from llmgw.control.cluster import Cluster
from llmgw.proto.calls import CONTROL_QUEUE, server_queue
from llmgw.workflows.accept_gpus import AcceptGpus
from llmgw.workflows.booked_hold import BookedHold
from llmgw.workflows.drain_node import DrainNode
from llmgw.workflows.facility import Facility
from llmgw.workflows.hold_domain import HoldDomain
from llmgw.workflows.install_engine import InstallEngine
from llmgw.workflows.maintain_node import MaintainNode
from llmgw.workflows.onboard_node import OnboardNode
from llmgw.workflows.reconcile import Reconcile
from llmgw.workflows.remove_node import RemoveNode
from llmgw.workflows.replace_replicas import Rebalance, RestartReplicas
from llmgw.workflows.replica import Replica
from llmgw.workflows.roll_nodes import RollNodes
from llmgw.workflows.slurm_auto import SlurmAuto
from llmgw.workflows.slurm_cluster import SlurmCluster
from llmgw.workflows.slurm_handover import SlurmHandover
from llmgw.workflows.slurm_schedule import SlurmSchedule
from llmgw.workflows.stage_weights import StageWeights
from llmgw.workflows.upgrade_nodes import UpgradeNodes

WORKFLOWS = [
    Reconcile,
    Replica,
    InstallEngine,
    OnboardNode,
    RemoveNode,
    AcceptGpus,
    Facility,
    HoldDomain,
    BookedHold,
    RestartReplicas,
    Rebalance,
    DrainNode,
    MaintainNode,
    RollNodes,
    StageWeights,
    SlurmAuto,
    SlurmCluster,
    SlurmHandover,
    SlurmSchedule,
    UpgradeNodes,
]


def workflow_runner() -> SandboxedWorkflowRunner:
    # The messages are pure. Importing them afresh for each run would cost 30 times what a run does.
    return SandboxedWorkflowRunner(
        SandboxRestrictions.default.with_passthrough_modules("llmgw.proto", "llmgw.util")
    )


def control_activities(cluster: Cluster) -> list[Callable[..., Any]]:
    return activities_of(
        Bookkeeping(cluster),
        Planning(cluster),
        Engines(cluster),
        Replicas(cluster),
        Onboard(cluster),
        Joining(cluster),
        Removals(cluster),
        GpuFaults(cluster),
        Maintenance(cluster),
        Staging(cluster),
        Replacing(cluster),
        Slurm(cluster),
        Upgrades(cluster),
        Turns(cluster),
        Rolls(cluster),
    )


def control_worker(cluster: Cluster, client: Client, notes: Interceptor) -> Worker:
    return Worker(
        client,
        task_queue=CONTROL_QUEUE,
        workflows=WORKFLOWS,
        activities=control_activities(cluster),
        interceptors=[notes],
        # The sandbox would import the workflows afresh for each replica, and keep every copy. Tests replay in it.
        workflow_runner=UnsandboxedWorkflowRunner(),
        # They take turns at the store. With more of them, each would wait until Temporal timed it out.
        max_concurrent_workflow_tasks=16,
        max_concurrent_activities=1000,
        max_heartbeat_throttle_interval=timedelta(seconds=1),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
    )


async def work_own_queue(cluster: Cluster, server: str) -> None:
    """Among several servers, for the steps that need this one's ssh keys."""
    if not cluster.store.shared:
        await asyncio.Event().wait()

    def worker(client: Client, notes: Interceptor) -> Worker:
        return Worker(
            client,
            task_queue=server_queue(server),
            activities=activities_of(Onboard(cluster)),
            interceptors=[notes],
            max_concurrent_activities=1000,
            max_heartbeat_throttle_interval=timedelta(seconds=1),
        )

    config = cluster.config
    await keep_working(
        worker,
        config.state_dir / "activities" / "own",
        lambda: config.local_agent_api,
        cluster.credentials,
        server,
        namespace=config.namespace,
    )
