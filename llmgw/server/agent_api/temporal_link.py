"""How this server reaches Temporal: directly, or through another server's agent API while it alone is cut off."""

import asyncio
import logging
from contextlib import suppress
from itertools import takewhile

import grpc
from temporalio.api.workflowservice import v1 as api

from llmgw.clients.channel import dial
from llmgw.control.cluster import Cluster
from llmgw.control.servers import server_id
from llmgw.server.upstream import Upstream
from llmgw.store import events, servers
from llmgw.store.operations import SYSTEM
from llmgw.store.servers import Server
from llmgw.util.errors import LlmgwError, Refused, Unavailable

log = logging.getLogger(__name__)

Headers = tuple[tuple[str, str], ...]

RELAYED = "llmgw-relayed"
"""Marks a call from another server. It is never passed on again, or two servers could pass it to and fro."""
ANSWER_WITHIN = 5.0
_DESCRIBE = "/temporal.api.workflowservice.v1.WorkflowService/DescribeNamespace"
_FIXES = {
    grpc.StatusCode.NOT_FOUND: "make it with `temporal operator namespace create --namespace {}`",
    grpc.StatusCode.UNAUTHENTICATED: "check `temporal.api_key` in server.yaml",
    grpc.StatusCode.PERMISSION_DENIED: (
        "check that `temporal.api_key` or the certificate of `temporal.tls` may use the namespace {}"
    ),
}


class _Route:
    """One channel that leads to Temporal, with the calls that are under way on it."""

    def __init__(self, headers: Headers, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self._headers = headers
        self._calls: set[grpc.aio.UnaryUnaryCall[bytes, bytes]] = set()

    async def call(
        self, method: str, request: bytes, headers: Headers, within: float | None, *, wait: bool
    ) -> bytes:
        stub: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self.channel.unary_unary(method)
        call = stub(request, timeout=within, metadata=headers + self._headers, wait_for_ready=wait)
        self._calls.add(call)
        try:
            return await call
        except asyncio.CancelledError:
            if call in self._calls:
                raise
            raise Unavailable("the server has changed its way to Temporal") from None
        finally:
            self._calls.discard(call)

    def abandon(self) -> None:
        """Fails the calls under way, so that they are made again. A poll would wait here for a minute."""
        while self._calls:
            self._calls.pop().cancel()

    async def namespace_id(self, namespace: str) -> str:
        request = api.DescribeNamespaceRequest(namespace=namespace).SerializeToString()
        reply = await self.call(_DESCRIBE, request, (), ANSWER_WITHIN, wait=False)
        return api.DescribeNamespaceResponse.FromString(reply).namespace_info.id


class TemporalLink:
    """Sends calls to Temporal directly, or through another server while this one cannot reach it."""

    def __init__(self, cluster: Cluster, upstream: Upstream) -> None:
        self._cluster, self._upstream = cluster, upstream
        self.namespace = upstream.namespace
        self._identity, self._direct = upstream.identity(), _Route(upstream.headers, upstream.dial())
        self._detour: _Route | None = None
        self._complaint: str | None = None
        self._compared: set[tuple[str, float]] = set()

    async def call(
        self, method: str, request: bytes, headers: Headers, within: float | None, *, relayed: bool = False
    ) -> bytes:
        route = self._direct if relayed else self._detour or self._direct
        # Another server may have a better way, so it is told at once that this one has none.
        return await route.call(method, request, headers, within, wait=not relayed)

    async def close(self) -> None:
        for route in filter(None, (self._direct, self._detour)):
            await route.channel.close()

    async def check(self) -> None:
        """Chooses the way. Raises `Refused` if a server that has run longer uses another Temporal."""
        if self._upstream.settings is None:
            return
        namespace_id = await self._try_direct(self._upstream.settings.address)
        if namespace_id is None:
            await self._find_detour()
        else:
            # The calls that are under way keep its channel open until they end.
            self._detour = None
            await self._compare(namespace_id)

    async def _try_direct(self, address: str) -> str | None:
        """Takes up renewed TLS files, and says in the log why Temporal cannot be used."""
        found = complaint = None
        try:
            if (identity := self._upstream.identity()) != self._identity:
                self._identity, self._direct.channel = identity, self._upstream.dial()
        except LlmgwError as error:
            complaint = str(error)
        try:
            found = await self._direct.namespace_id(self.namespace)
        except grpc.aio.AioRpcError as error:
            fix = _FIXES.get(error.code(), "check `temporal.address` and `temporal.tls` in server.yaml")
            complaint = complaint or f"{error.details()}; {fix.format(self.namespace)}"
        if complaint and complaint != self._complaint:
            log.warning("cannot use Temporal at %s: %s", address, complaint)
        elif self._complaint and not complaint:
            log.info("Temporal at %s answers again", address)
        self._complaint = complaint
        return found

    async def _find_detour(self) -> None:
        """While no server reaches Temporal, calls wait for the direct way, as they do with one server."""
        if lost := self._detour:
            if await self._ask(lost):
                return
            self._detour = None
            lost.abandon()
            await lost.channel.close()
        own, up = server_id(self._cluster.config), await self._servers()
        for peer in (server for server in up if server.id != own):
            if await self._ask(route := self._through(peer)):
                self._detour = route
                self._direct.abandon()
                name = next((server.name for server in up if server.id == own), own)
                what = f"server {name} cannot reach Temporal, and goes through {peer.name} at {peer.address}"
                log.warning("%s", what)
                await self._cluster.store.write(events.record, SYSTEM, what)
                return
            await route.channel.close()

    async def _compare(self, namespace_id: str) -> None:
        """Two Temporals can each have a namespace of one name, and each would carry out every operation."""
        own = server_id(self._cluster.config)
        for older in takewhile(lambda server: server.id != own, await self._servers()):
            if (older.id, older.started_at) in self._compared:
                continue
            async with (route := self._through(older)).channel:
                theirs = await self._ask(route)
            if theirs == namespace_id:
                self._compared.add((older.id, older.started_at))
            elif theirs:
                raise Refused(
                    f"the server {older.name} at {older.address} uses another Temporal cluster, which also has a "
                    f"namespace {self.namespace}; correct `temporal.address` in server.yaml, or, to change "
                    "Temporal, stop every server first"
                )

    async def _servers(self) -> list[Server]:
        store = self._cluster.store
        return await store.read(servers.up) if store.shared else []

    def _through(self, peer: Server) -> _Route:
        return _Route(((RELAYED, "1"),), dial(peer.address, self._cluster.credentials))

    async def _ask(self, route: _Route) -> str | None:
        with suppress(grpc.aio.AioRpcError):
            return await route.namespace_id(self.namespace)
        return None
