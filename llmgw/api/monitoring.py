"""Health and metrics, which need no token, and Prometheus' service discovery, which names nodes and so does."""

import asyncio
import logging
import time
from dataclasses import dataclass

from fastapi import APIRouter, Request
from prometheus_client import REGISTRY, generate_latest
from starlette.responses import PlainTextResponse, Response

from llmgw.api.backend import TheBackend, TheCluster
from llmgw.api.metrics import exposition
from llmgw.api.roles import needs
from llmgw.control.cluster import Cluster
from llmgw.control.nodes import exporters
from llmgw.proto.monitoring import ServerHealth, TargetGroup
from llmgw.store import operations
from llmgw.store.write_check import WriteCheck
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

FRESH_FOR = 5.0
TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter(tags=["monitoring"])


@router.get("/health", responses={503: {"model": ServerHealth, "description": "Not ready"}})
async def health(request: Request, backend: TheBackend, response: Response) -> ServerHealth:
    """200 while the store can be read and written, once Temporal has started."""
    store = backend.cluster.store
    await store.read(operations.revision)
    if not hasattr(request.app.state, "write_check"):
        request.app.state.write_check = WriteCheck(store)
    if not await request.app.state.write_check.passes():
        response.status_code = 503
        return ServerHealth(status="store_not_writable")
    response.status_code = 200 if backend.temporal else 503
    return ServerHealth(status="ok" if backend.temporal else "starting")


@dataclass(frozen=True)
class _Reading:
    """The metrics as they were read once, for all the scrapes of the next few seconds."""

    text: bytes | None
    """None when the store could not be read."""
    ended_at: float


def _read(cluster: Cluster) -> _Reading:
    try:
        return _Reading(exposition(cluster), time.monotonic())
    except Unavailable as error:
        log.warning("no metrics: %s", error)
        return _Reading(None, time.monotonic())


def _stale(reading: asyncio.Task[_Reading]) -> bool:
    if not reading.done():
        return False
    if reading.cancelled() or reading.exception():
        return True
    return time.monotonic() - reading.result().ended_at >= FRESH_FOR


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request, cluster: TheCluster) -> Response:
    """The cluster's metrics, in Prometheus' text format."""
    # Anyone may ask, so however many do, they share one reading of the store.
    reading: asyncio.Task[_Reading] | None = getattr(request.app.state, "metrics", None)
    if reading is None or _stale(reading):
        reading = request.app.state.metrics = asyncio.create_task(asyncio.to_thread(_read, cluster))
    text = (await asyncio.shield(reading)).text
    if text is None:
        raise Unavailable("the store cannot be read, so there are no metrics; the server's log says why")
    return Response(text + generate_latest(REGISTRY), media_type=TEXT_FORMAT)


@router.get("/api/v1/prometheus/targets", dependencies=needs("viewer"))
async def prometheus_targets(cluster: TheCluster) -> list[TargetGroup]:
    """The node exporters and their locations, for Prometheus' `http_sd_configs`."""
    return await cluster.store.read(exporters.targets)
