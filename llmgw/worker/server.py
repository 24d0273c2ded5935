"""The server's parts, wired together."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import uvicorn
import uvloop
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from llmgw.activities.client import keep_working
from llmgw.activities.control.engines import Engines
from llmgw.activities.control.joining import Joining
from llmgw.activities.control.maintenance import Maintenance
from llmgw.activities.control.onboard import Onboard
from llmgw.activities.control.operations import Bookkeeping, Planning
from llmgw.activities.control.removal import Removals
from llmgw.activities.control.replicas import Replicas
from llmgw.activities.control.slurm import Slurm
from llmgw.activities.control.staging import Staging
from llmgw.activities.control.upgrades import Upgrades
from llmgw.activities.support import activities_of
from llmgw.api.app import create_app
from llmgw.api.backend import Backend
from llmgw.commands import servers
from llmgw.commands.cluster import Cluster
from llmgw.host.tasks import first_of, told_to_stop
from llmgw.proto.calls import CONTROL_QUEUE, server_queue
from llmgw.proto.config import ServerConfig
from llmgw.proto.errors import Unavailable
from llmgw.proto.maintenance import FACILITY
from llmgw.relay.sockets import allow_many_sockets
from llmgw.store import operations
from llmgw.store.servers import leave
from llmgw.worker.cache_upkeep import CacheUpkeep
from llmgw.worker.clock import ClockWatch
from llmgw.worker.copies import Copies
from llmgw.worker.door.server import Door
from llmgw.worker.listener_upkeep import admin_context, keep_certificates
from llmgw.worker.probes import Probes
from llmgw.worker.rejoin import keep_rejoining
from llmgw.worker.state import open_state
from llmgw.worker.sweep import Sweep
from llmgw.worker.upkeep import Upkeep, keep_beating
from llmgw.worker.upstream import Upstream
from llmgw.workflows.drain_node import DrainNode
from llmgw.workflows.facility import Facility
from llmgw.workflows.hold_domain import HoldDomain
from llmgw.workflows.install_engine import InstallEngine
from llmgw.workflows.onboard_node import OnboardNode
from llmgw.workflows.reconcile import Reconcile
from llmgw.workflows.remove_node import RemoveNode
from llmgw.workflows.replica import Replica
from llmgw.workflows.slurm_cluster import SlurmCluster
from llmgw.workflows.slurm_handover import SlurmHandover
from llmgw.workflows.slurm_schedule import SlurmSchedule
from llmgw.workflows.stage_weights import StageWeights
from llmgw.workflows.upgrade_nodes import UpgradeNodes

log = logging.getLogger(__name__)

LEAVE_WITHIN = 2.0
WORKFLOWS = [
    Reconcile,
    Replica,
    InstallEngine,
    OnboardNode,
    RemoveNode,
    Facility,
    HoldDomain,
    DrainNode,
    StageWeights,
    SlurmCluster,
    SlurmHandover,
    SlurmSchedule,
    UpgradeNodes,
]


def workflow_runner() -> SandboxedWorkflowRunner:
    # The messages are pure. Importing them afresh for each run would cost 30 times what a run does.
    return SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("llmgw.proto"))


def control_activities(cluster: Cluster) -> list[Callable[..., Any]]:
    return activities_of(
        Bookkeeping(cluster),
        Planning(cluster),
        Engines(cluster),
        Replicas(cluster),
        Onboard(cluster),
        Joining(cluster),
        Removals(cluster),
        Maintenance(cluster),
        Staging(cluster),
        Slurm(cluster),
        Upgrades(cluster),
    )


def control_worker(cluster: Cluster, client: Client) -> Worker:
    return Worker(
        client,
        task_queue=CONTROL_QUEUE,
        workflows=WORKFLOWS,
        activities=control_activities(cluster),
        # The sandbox would import the workflows afresh for each replica, and keep every copy. Tests replay in it.
        workflow_runner=UnsandboxedWorkflowRunner(),
        # They take turns at the store. With more of them, each would wait until Temporal timed it out.
        max_concurrent_workflow_tasks=16,
        # Most of them only wait, for a download that another is doing.
        max_concurrent_activities=1000,
        max_heartbeat_throttle_interval=timedelta(seconds=1),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
    )


async def _work_own_queue(cluster: Cluster, server: str) -> None:
    """Among several servers, for the steps that need this one's ssh keys."""
    if not cluster.store.shared:
        await asyncio.Event().wait()

    def worker(client: Client) -> Worker:
        return Worker(
            client,
            task_queue=server_queue(server),
            activities=activities_of(Onboard(cluster)),
            max_concurrent_activities=1000,
            max_heartbeat_throttle_interval=timedelta(seconds=1),
        )

    config = cluster.config
    await keep_working(
        worker, lambda: config.local_door, cluster.credentials, server, namespace=config.namespace
    )


class _AdminServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process as a whole decides when to stop."""
        yield


async def _serve_admin(backend: Backend, listener: socket.socket) -> None:
    tls = admin_context(backend.cluster)
    # No access log: the sign-in link's token is in its URL.
    settings = uvicorn.Config(
        create_app(backend),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        ssl_context_factory=(lambda *_: tls) if tls else None,
    )
    await _AdminServer(settings).serve([listener])


async def _serve(
    cluster: Cluster, admin: socket.socket, temporal: Upstream, ui_socket: str, running: Future[None]
) -> None:
    config = cluster.config
    sweep = Sweep(cluster.store)
    backend = Backend(cluster, ui_socket, temporal_is_away=lambda: sweep.temporal_is_away)
    door = Door(cluster, temporal)
    clock = ClockWatch(cluster.store, servers.server_id(config))
    await clock.start()
    own = await cluster.store.write(servers.enter, config)
    await door.open()
    # server.yaml may have new budgets.
    await cluster.store.write(operations.replan)
    # It must be there to be signalled before anything is held.
    await cluster.store.write(operations.request, FACILITY)
    log.info("admin API on %s, door on %s", config.admin_listen, config.agent_listen)

    def on_client(client: Client) -> None:
        backend.temporal = client
        sweep.use(client)

    async def temporal_lasts() -> None:
        await asyncio.wrap_future(running)

    await first_of(
        told_to_stop(),
        _serve_admin(backend, admin),
        sweep.run(),
        clock.run(),
        Upkeep(cluster).run(),
        keep_beating(cluster, own),
        Copies(cluster).run(),
        CacheUpkeep(cluster).run(),
        keep_certificates(cluster),
        _work_own_queue(cluster, own.id),
        Probes(cluster).run(),
        keep_rejoining(cluster, lambda: backend.temporal),
        keep_working(
            lambda client: control_worker(cluster, client),
            lambda: config.local_door,
            cluster.credentials,
            "server",
            on_client,
            config.namespace,
        ),
        door.run(),
        temporal_lasts(),
    )
    if cluster.store.shared:
        # Or a restart with a new `advertise` would find its former self still up, and refuse to run beside it.
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(cluster.store.write(leave, own.id), LEAVE_WITHIN)


def serve(
    config: ServerConfig, admin: socket.socket, grpc_socket: str, ui_socket: str, running: Future[None]
) -> None:
    """The sockets and `running` are the embedded Temporal's."""
    allow_many_sockets()
    # Not `uvloop.run`, whose clean-up would wait for threads that are downloading.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(
        _serve(open_state(config), admin, Upstream(config.temporal, grpc_socket), ui_socket, running)
    )
