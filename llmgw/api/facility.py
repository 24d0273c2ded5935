"""Labels, drains, holds, and questions for the planner."""

from fastapi import APIRouter
from starlette.responses import JSONResponse

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import needs
from llmgw.config.fleet_file import FleetFile
from llmgw.control.maintenance import drains, facility
from llmgw.control.nodes import labels
from llmgw.control.planning import insight
from llmgw.proto.insight import Explanation, Headroom
from llmgw.proto.maintenance import (
    DomainView,
    DrainRequest,
    HoldRequest,
    Labelled,
    LabelRequest,
    Moving,
    Released,
    ReleaseRequest,
)
from llmgw.store import decisions

router = APIRouter(tags=["facility"])


@router.post("/nodes/{id}/labels", dependencies=needs("operator"))
async def label(id: str, request: LabelRequest, cluster: TheCluster, author: Author) -> Labelled:
    """Set or remove a node's labels."""
    (labelled,) = await decisions.commit(cluster.store, labels.prepare, author, [id], request)
    return labelled


@router.post("/nodes/{id}/drain", dependencies=needs("operator"))
async def drain(id: str, request: DrainRequest, cluster: TheCluster, author: Author) -> Moving:
    """Move the replicas off a node, or show what that would do."""
    return await insight.moving(
        cluster, lambda db: drains.drain(db, cluster.config, author, id, request), dry=request.dry_run
    )


@router.get("/facility", dependencies=needs("viewer"))
async def list_domains(cluster: TheCluster) -> list[DomainView]:
    """List the domains, with their power and holds."""
    return await cluster.store.read(insight.domains, cluster)


@router.post("/facility/hold", dependencies=needs("operator"))
async def hold(request: HoldRequest, cluster: TheCluster, author: Author) -> Moving:
    """Hold a domain, or show what that would do."""
    return await insight.moving(
        cluster, lambda db: facility.hold(db, cluster.config, author, request), dry=request.dry_run
    )


@router.post("/facility/release", dependencies=needs("operator"))
async def release(request: ReleaseRequest, cluster: TheCluster, author: Author) -> Released:
    """Release a held domain."""
    return await cluster.store.write(facility.release, author, request.domain, request.reason)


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
