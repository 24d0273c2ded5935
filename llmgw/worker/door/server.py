"""The door's listener."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from llmgw.commands.cluster import Cluster
from llmgw.host.tasks import first_of, pause
from llmgw.proto import door
from llmgw.proto.errors import Refused, Unavailable
from llmgw.security.credentials import Credentials
from llmgw.security.tokens import kept_secret
from llmgw.uplink.channel import NO_BANDWIDTH_PROBES
from llmgw.worker.door import temporal
from llmgw.worker.door.files import Files
from llmgw.worker.door.guard import Guard
from llmgw.worker.door.intake import Intake
from llmgw.worker.door.listener import ListenerRenewal
from llmgw.worker.door.publisher import Publisher
from llmgw.worker.door.revocations import RevocationFeed
from llmgw.worker.door.service import DoorService
from llmgw.worker.door.temporal_link import TemporalLink
from llmgw.worker.door.traffic import TIDY_EVERY, Traffic
from llmgw.worker.upstream import Upstream

log = logging.getLogger(__name__)

EVERY = 1.0
CHECK_TEMPORAL_EVERY = 5.0
_OPTIONS = (
    # By default, a second server on a taken port would silently share it.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", door.MAX_MESSAGE),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
    ("grpc.http2.max_ping_strikes", 0),
    NO_BANDWIDTH_PROBES,
)


def _is_a_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a caller hangs up in the middle of a reply, which any caller may do."""
    kind = record.exc_info[0] if record.exc_info else None
    return kind is None or kind.__name__ != "ExecuteBatchError"


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)


class _Methods(grpc.GenericRpcHandler):
    def __init__(
        self,
        service: DoorService,
        files: Files,
        traffic: Traffic,
        revocations: RevocationFeed,
        proxy: temporal.TemporalProxy,
        listeners: ListenerRenewal,
    ) -> None:
        self._proxy = proxy
        self._own: dict[str, Any] = {
            door.REPORT: grpc.stream_stream_rpc_method_handler(service.report),
            door.ROUTES: grpc.unary_stream_rpc_method_handler(service.routes),
            door.REVOCATIONS: grpc.unary_stream_rpc_method_handler(revocations.follow),
            door.REVISION: grpc.unary_unary_rpc_method_handler(service.revision),
            door.TRAFFIC: grpc.unary_unary_rpc_method_handler(traffic.take),
            door.FETCH: grpc.unary_stream_rpc_method_handler(files.fetch),
            door.GIVE_BACK: grpc.stream_unary_rpc_method_handler(files.give_back.take),
            door.HOLDS: grpc.unary_unary_rpc_method_handler(files.holds),
            door.NOTE: grpc.unary_unary_rpc_method_handler(files.note),
            door.PREPARE: grpc.unary_unary_rpc_method_handler(files.prepare),
            door.ENV: grpc.unary_unary_rpc_method_handler(service.env),
            door.SLURM: grpc.unary_unary_rpc_method_handler(service.slurm),
            door.KEEP_LOG: grpc.unary_unary_rpc_method_handler(service.keep_log),
            door.RENEW: grpc.unary_unary_rpc_method_handler(service.renew),
            door.RENEW_LISTENER: grpc.unary_unary_rpc_method_handler(listeners.renew),
        }

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        if method.startswith(temporal.PREFIX):
            return grpc.unary_unary_rpc_method_handler(partial(self._proxy.call, method))
        return self._own.get(method)


def _rotating(credentials: Credentials) -> grpc.ServerCredentials:
    loaded = credentials.stamp()

    def load() -> grpc.ServerCertificateConfiguration:
        pair = (credentials.key.read_bytes(), credentials.certificate.read_bytes())
        return grpc.ssl_server_certificate_configuration([pair], credentials.authority.read_bytes())

    def if_renewed() -> Any:
        nonlocal loaded
        if (stamp := credentials.stamp()) == loaded:
            return None
        loaded = stamp
        return load()

    return grpc.dynamic_ssl_server_credentials(load(), if_renewed, require_client_authentication=True)


class Door:
    def __init__(self, cluster: Cluster, upstream: Upstream) -> None:
        self._cluster = cluster
        self._guard = Guard(cluster.store)
        self._intake = Intake(cluster)
        self._publisher = Publisher(cluster.store)
        # Kept across restarts, or tasks that are under way could no longer be answered.
        secret = kept_secret(cluster.config.state_dir / "authority" / "task.secret").encode()
        self._link = TemporalLink(cluster, upstream)
        proxy = temporal.TemporalProxy(self._link, self._guard, secret)
        service = DoorService(cluster, self._guard, self._intake, self._publisher)
        self._traffic = Traffic(cluster.store, self._guard, self._publisher)
        self._revocations = RevocationFeed(cluster.store, self._guard)
        self._server = grpc.aio.server(
            handlers=[
                _Methods(
                    service,
                    Files(cluster, self._guard),
                    self._traffic,
                    self._revocations,
                    proxy,
                    ListenerRenewal(cluster, self._guard),
                )
            ],
            options=_OPTIONS,
        )

    async def open(self) -> None:
        # First, so that a server with the wrong Temporal has started nothing there.
        await self._link.check()
        await self._guard.refresh()
        await self._publisher.refresh()
        await self._revocations.open()
        address = self._cluster.config.agent_listen
        try:
            self._server.add_secure_port(address, _rotating(self._cluster.credentials))
        except RuntimeError:
            raise Refused(f"cannot listen on {address}; change `agent_listen` in server.yaml") from None
        await self._server.start()

    async def run(self) -> None:
        store = self._cluster.store
        try:
            await first_of(
                _repeat(self._guard.refresh, store.watch()),
                _repeat(self._revocations.refresh, store.watch()),
                _repeat(self._publisher.refresh, self._publisher.stale),
                _repeat(self._link.check, asyncio.Event(), CHECK_TEMPORAL_EVERY),
                _repeat(self._intake.flush, asyncio.Event()),
                _repeat(self._traffic.tidy, asyncio.Event(), TIDY_EVERY),
            )
        finally:
            await self._server.stop(None)
            await self._link.close()


async def _repeat(job: Callable[[], Awaitable[None]], sooner: asyncio.Event, every: float = EVERY) -> None:
    """While the store cannot be read, what was last read stays in force."""
    while True:
        await pause(sooner, every)
        try:
            await job()
        except Unavailable as error:
            log.warning("%s", error)
            await asyncio.sleep(EVERY)
