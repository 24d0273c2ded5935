"""The agent API's listener."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from llmgw.clients.channel import LISTENER_OPTIONS, rotating
from llmgw.control.cluster import Cluster
from llmgw.proto import agent_api
from llmgw.security.tokens import kept_secret
from llmgw.server.agent_api import request_log, temporal
from llmgw.server.agent_api.files import Files
from llmgw.server.agent_api.guard import Guard
from llmgw.server.agent_api.intake import Intake
from llmgw.server.agent_api.listener import ListenerRenewal
from llmgw.server.agent_api.peers import Peers
from llmgw.server.agent_api.publisher import Publisher
from llmgw.server.agent_api.revocations import RevocationFeed
from llmgw.server.agent_api.service import AgentService
from llmgw.server.agent_api.spending import SpendingFeed
from llmgw.server.agent_api.temporal_link import TemporalLink
from llmgw.server.agent_api.traffic import TIDY_EVERY, Traffic
from llmgw.server.silence import longest_pause
from llmgw.server.upstream import Upstream
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.tasks import first_of, pause

log = logging.getLogger(__name__)

EVERY = 1.0
CHECK_TEMPORAL_EVERY = 5.0
_OPTIONS = (*LISTENER_OPTIONS, ("grpc.max_receive_message_length", agent_api.MAX_MESSAGE))


def _is_a_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a caller hangs up in the middle of a reply, which any caller may do."""
    kind = record.exc_info[0] if record.exc_info else None
    return kind is None or kind.__name__ != "ExecuteBatchError"


logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)


class _Methods(grpc.GenericRpcHandler):
    """Maps each gRPC method of the agent API to its handler."""

    def __init__(self, own: dict[str, Any], proxy: temporal.TemporalProxy) -> None:
        self._own, self._proxy = own, proxy

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        if method.startswith(temporal.PREFIX):
            return grpc.unary_unary_rpc_method_handler(partial(self._proxy.call, method))
        return self._own.get(method)


class AgentApi:
    """Runs the gRPC listener that nodes and gateways dial, and the loops that keep its answers current."""

    def __init__(self, cluster: Cluster, upstream: Upstream) -> None:
        self._cluster = cluster
        self._guard = Guard(cluster.store)
        self._intake = Intake(cluster)
        self.attendance = self._intake.attendance
        self._publisher = Publisher(cluster.store, longest_pause(cluster.config.timings.unreachable_after))
        # Kept across restarts, or tasks that are under way could no longer be answered.
        secret = kept_secret(cluster.config.state_dir / "authority" / "task.secret").encode()
        self._link = TemporalLink(cluster, upstream)
        proxy = temporal.TemporalProxy(self._link, self._guard, secret)
        service = AgentService(cluster, self._guard, self._intake, self._publisher)
        self._traffic = Traffic(cluster.store, self._guard, self._publisher)
        self._log = request_log.LogIntake(cluster, self._guard)
        self._revocations = RevocationFeed(cluster.store, self._guard)
        self._spending = SpendingFeed(cluster.store, self._guard)
        files, listeners = Files(cluster, self._guard), ListenerRenewal(cluster, self._guard)
        peers = Peers(cluster.store, self._guard)
        own: dict[str, Any] = {
            agent_api.REPORT: grpc.stream_stream_rpc_method_handler(service.report),
            agent_api.ROUTES: grpc.unary_stream_rpc_method_handler(service.routes),
            agent_api.REVOCATIONS: grpc.unary_stream_rpc_method_handler(self._revocations.follow),
            agent_api.REVISION: grpc.unary_unary_rpc_method_handler(service.revision),
            agent_api.TRAFFIC: grpc.unary_unary_rpc_method_handler(self._traffic.take),
            agent_api.SPENDING: grpc.unary_stream_rpc_method_handler(self._spending.follow),
            agent_api.SPENT: grpc.unary_unary_rpc_method_handler(self._spending.take),
            agent_api.REQUEST_LOG: grpc.unary_unary_rpc_method_handler(self._log.take),
            agent_api.FETCH: grpc.unary_stream_rpc_method_handler(files.fetch),
            agent_api.DIGESTS: grpc.unary_unary_rpc_method_handler(files.digests),
            agent_api.SOURCE: grpc.unary_unary_rpc_method_handler(peers.source),
            agent_api.ADMIT: grpc.unary_unary_rpc_method_handler(peers.admit),
            agent_api.OFFER: grpc.unary_unary_rpc_method_handler(peers.offer),
            agent_api.GIVE_BACK: grpc.stream_unary_rpc_method_handler(files.give_back.take),
            agent_api.HOLDS: grpc.unary_unary_rpc_method_handler(files.holds),
            agent_api.NOTE: grpc.unary_unary_rpc_method_handler(files.note),
            agent_api.PREPARE: grpc.unary_unary_rpc_method_handler(files.prepare),
            agent_api.ENV: grpc.unary_unary_rpc_method_handler(service.env),
            agent_api.SLURM: grpc.unary_unary_rpc_method_handler(service.slurm),
            agent_api.KEEP_LOG: grpc.unary_unary_rpc_method_handler(service.keep_log),
            agent_api.PERMIT: grpc.unary_unary_rpc_method_handler(service.permit),
            agent_api.KEEP_OUTPUT: grpc.unary_unary_rpc_method_handler(service.keep_output),
            agent_api.RENEW: grpc.unary_unary_rpc_method_handler(service.renew),
            agent_api.RENEW_LISTENER: grpc.unary_unary_rpc_method_handler(listeners.renew),
        }
        self._server = grpc.aio.server(handlers=[_Methods(own, proxy)], options=_OPTIONS)

    async def open(self) -> None:
        # First, so that a server with the wrong Temporal has started nothing there.
        await self._link.check()
        await self._guard.refresh()
        await self._publisher.refresh()
        await self._revocations.open()
        address = self._cluster.config.agent_listen
        try:
            self._server.add_secure_port(address, rotating(self._cluster.credentials))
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
                _repeat(self._spending.refresh, store.watch()),
                _repeat(self._link.check, asyncio.Event(), CHECK_TEMPORAL_EVERY),
                _repeat(self._intake.flush, asyncio.Event()),
                _repeat(self._traffic.tidy, asyncio.Event(), TIDY_EVERY),
                _repeat(self._log.tidy, asyncio.Event(), request_log.TIDY_EVERY),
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
