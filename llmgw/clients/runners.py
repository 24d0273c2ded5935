"""A server's own calls to runners: the first token, the log, and whether one still answers."""

from typing import Any, Self, TypeVar

import httpx
from pydantic import ValidationError

from llmgw.proto import runner
from llmgw.proto.address import Address
from llmgw.proto.base import Message
from llmgw.proto.probe import has_computed, probe_request
from llmgw.proto.routes import ReplicaBackend
from llmgw.proto.weights import Task
from llmgw.security.credentials import Credentials
from llmgw.security.identity import node_tls_name
from llmgw.util.errors import Refused, Unavailable

MOST_BYTES = 4 * 2**20
M = TypeVar("M", bound=Message)


def _where(to: ReplicaBackend) -> str:
    return f"the runner on {to.node} at {Address(to.host, to.port)}"


class RunnerClient:
    """Calls runners from a server, over mutual TLS, for their status, their log or a first token."""

    def __init__(self, credentials: Credentials) -> None:
        self._http = httpx.AsyncClient(
            verify=credentials.client_context(),
            trust_env=False,
            # A pooled connection was checked against one node's name, and must not be reused for another.
            limits=httpx.Limits(max_keepalive_connections=0, max_connections=None),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def _fetch(self, to: ReplicaBackend, path: str, timeout: float, body: Any = None) -> bytes:
        where = _where(to)
        content = bytearray()
        try:
            async with self._http.stream(
                "GET" if body is None else "POST",
                f"https://{Address(to.host, to.port)}{path}",
                json=body,
                headers={runner.REPLICA_HEADER: to.id},
                extensions={"sni_hostname": node_tls_name(to.node)},
                timeout=httpx.Timeout(timeout, connect=min(timeout, 5)),
            ) as response:
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > MOST_BYTES:
                        raise Unavailable(f"{where} sent more than {MOST_BYTES} bytes")
        except httpx.TransportError as error:
            raise Unavailable(
                f"cannot reach {where} ({str(error) or 'it timed out'}); "
                "check the firewall, and `mgmt_addr` in the node's agent.yaml"
            ) from None
        if response.status_code != 200:
            raise Unavailable(
                f"{where} answered {response.status_code}: {content[:500].decode(errors='replace')}"
            )
        return bytes(content)

    async def _call(self, to: ReplicaBackend, path: str, gives: type[M], timeout: float) -> M:
        try:
            return gives.model_validate_json(await self._fetch(to, path, timeout))
        except ValidationError:
            raise Unavailable(f"{_where(to)} gave an answer that cannot be read") from None

    async def status(self, backend: ReplicaBackend) -> runner.RunnerStatus:
        return await self._call(backend, runner.STATUS_PATH, runner.RunnerStatus, 2)

    async def log(self, backend: ReplicaBackend, offset: int | None) -> runner.LogChunk:
        query = "" if offset is None else f"?offset={offset}"
        return await self._call(backend, runner.LOG_PATH + query, runner.LogChunk, 5)

    async def prove(self, backend: ReplicaBackend, model: str, task: Task) -> None:
        """Makes the engine compute something. A health check alone can pass while it is dead."""
        path, body = probe_request(model, task)
        if not has_computed(task, await self._fetch(backend, path, 300, body)):
            raise Refused("the engine answers, but makes no token")
