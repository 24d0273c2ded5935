"""The server's parts, wired together."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import uvicorn
import uvloop
from temporalio.client import Client

from llmgw.api.app import create_app
from llmgw.api.backend import Backend
from llmgw.clients.temporal import keep_working
from llmgw.config.server import ServerConfig
from llmgw.control import servers
from llmgw.control.cluster import Cluster
from llmgw.control.maintenance import power
from llmgw.proto.maintenance import FACILITY
from llmgw.relay.sockets import allow_many_sockets
from llmgw.server.agent_api.server import AgentApi
from llmgw.server.cache_upkeep import CacheUpkeep
from llmgw.server.clock import ClockWatch
from llmgw.server.copies import FileCopier
from llmgw.server.gpu_meter import meter_gpus
from llmgw.server.gpu_sampler import sample_gpus
from llmgw.server.listener_upkeep import admin_context, keep_certificates
from llmgw.server.notifier import Notifier
from llmgw.server.presence import PresenceWatch
from llmgw.server.probes import RunnerProber
from llmgw.server.rejoin import keep_rejoining
from llmgw.server.sso_checks import SsoChecks
from llmgw.server.state import open_state
from llmgw.server.upkeep import Upkeep, send_heartbeats
from llmgw.server.upstream import Upstream
from llmgw.store import operations
from llmgw.store.servers import leave
from llmgw.util.errors import Unavailable
from llmgw.util.tasks import first_of, wait_for_stop_signal
from llmgw.worker.control import (
    control_worker,
    work_own_queue,
)
from llmgw.worker.sweep import Sweep

log = logging.getLogger(__name__)

LEAVE_WITHIN = 2.0


class _AdminServer(uvicorn.Server):
    """Serves the admin API, and leaves the handling of signals to the server process."""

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
    backend = Backend(replace(cluster, temporal_is_away=lambda: sweep.temporal_is_away), ui_socket)
    sso_checks = SsoChecks(cluster, backend.sso)
    backend.cluster = replace(backend.cluster, issuer_trouble=lambda: sso_checks.trouble)
    agent_api = AgentApi(cluster, temporal)
    prober = RunnerProber(cluster)
    clock = ClockWatch(cluster.store, servers.server_id(config))
    await clock.start()
    own = await cluster.store.write(servers.enter, config)
    await agent_api.open()
    await cluster.store.write(power.copy_from_file, config)
    # server.yaml may have a new margin, or new estimates.
    await cluster.store.write(operations.replan)
    # It must be there to be signalled before anything is held.
    await cluster.store.write(operations.request, FACILITY)
    log.info("admin API on %s, agent API on %s", config.admin_listen, config.agent_listen)

    def on_client(client: Client) -> None:
        backend.temporal = client
        sweep.use(client)

    async def temporal_lasts() -> None:
        await asyncio.wrap_future(running)

    await first_of(
        wait_for_stop_signal(),
        _serve_admin(backend, admin),
        sweep.run(),
        clock.run(),
        Upkeep(cluster).run(),
        send_heartbeats(cluster, own),
        FileCopier(cluster).run(),
        CacheUpkeep(cluster).run(),
        sample_gpus(cluster),
        meter_gpus(cluster),
        keep_certificates(cluster),
        work_own_queue(cluster, own.id),
        prober.run(),
        PresenceWatch(cluster, agent_api.attendance, prober).run(),
        Notifier(backend.cluster).run(),
        sso_checks.run(),
        keep_rejoining(cluster, lambda: backend.temporal),
        keep_working(
            partial(control_worker, cluster),
            config.state_dir / "activities" / "control",
            lambda: config.local_agent_api,
            cluster.credentials,
            "server",
            on_client,
            config.namespace,
        ),
        agent_api.run(),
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
    # A query gives up the interpreter at each row. Beside a thread that plans, it would wait 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    # A large fleet is millions of objects that last. By default, each listing of it would search them for garbage.
    gc.set_threshold(20_000, 10, 20)
    # Not `uvloop.run`, whose clean-up would wait for threads that are downloading.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(
        _serve(open_state(config), admin, Upstream(config.temporal, grpc_socket), ui_socket, running)
    )
