"""Domains, and questions for the planner."""

import time

from fastapi import APIRouter
from starlette.responses import JSONResponse

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.api.usage import Moment
from llmgw.config.fleet_file import FleetFile
from llmgw.control.maintenance import domains
from llmgw.control.planning import insight
from llmgw.control.usage import recorded_load
from llmgw.proto.insight import Explanation, Headroom
from llmgw.proto.maintenance import (
    DomainView,
)
from llmgw.proto.traffic import LoadHistory

router = APIRouter(tags=["facility"])


@router.get("/facility", dependencies=needs("viewer"))
async def list_domains(cluster: TheCluster) -> list[DomainView]:
    """List the domains, with their power and holds."""
    return await cluster.store.read(domains.listing, cluster)


@router.get("/placement/{model:path}", dependencies=needs("viewer"))
async def explain_placement(model: str, cluster: TheCluster) -> Explanation:
    """Explain where a model's replicas are, and why any is unplaced."""
    return await insight.explanation(cluster, model)


@router.get("/headroom", dependencies=needs("viewer"))
async def headroom(cluster: TheCluster) -> list[Headroom]:
    """Show how many more replicas of each model would fit."""
    return await insight.room(cluster)


@router.get("/export", dependencies=needs("operator"), response_model=FleetFile)
async def export(cluster: TheCluster) -> JSONResponse:
    """Export the fleet as a file that `llmgw plan` reads."""
    return JSONResponse((await insight.export(cluster)).model_dump(mode="json", exclude_defaults=True))


@router.get("/export/load", dependencies=needs("viewer"))
async def export_load(cluster: TheCluster, since: Moment = None) -> LoadHistory:
    """Export each model's peak load by the minute, of the last 31 days at most."""
    return await cluster.store.read(recorded_load.between, since or 0, time.time())
