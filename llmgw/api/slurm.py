"""Slurm."""

from fastapi import APIRouter

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import needs
from llmgw.control.planning import insight
from llmgw.control.slurm import cluster as settings
from llmgw.control.slurm import handover, lending, schedules, status
from llmgw.proto.slurm import (
    ContainersRequest,
    EnableRequest,
    Lending,
    LendRequest,
    MembersRequest,
    ReclaimRequest,
    ScheduleRequest,
    ScheduleView,
    SharedRequest,
    SlurmStatus,
    Started,
    UsersRequest,
)
from llmgw.store import decisions

router = APIRouter(prefix="/slurm", tags=["slurm"])


@router.get("", dependencies=needs("viewer"))
async def slurm_status(cluster: TheCluster) -> SlurmStatus:
    """Show Slurm's state and each node's phase."""
    return await cluster.store.read(status.status)


@router.post("/enable", dependencies=needs("admin"))
async def enable(request: EnableRequest, cluster: TheCluster, author: Author) -> Started:
    """Set Slurm up, or join an existing cluster."""
    return await cluster.store.write(settings.enable, author, request)


@router.post("/disable", dependencies=needs("admin"))
async def disable(cluster: TheCluster, author: Author) -> Started:
    """Reclaim every node, and turn Slurm off."""
    return await cluster.store.write(settings.disable, author)


@router.post("/nodes", dependencies=needs("admin"))
async def change_nodes(request: MembersRequest, cluster: TheCluster, author: Author) -> Started:
    """Add nodes to Slurm, or take them out."""
    return await cluster.store.write(settings.change_members, author, request)


@router.post("/shared", dependencies=needs("admin"))
async def set_shared_path(request: SharedRequest, cluster: TheCluster, author: Author) -> Started:
    """Set the path that all machines share."""
    return await cluster.store.write(settings.set_shared, author, request)


@router.post("/users", dependencies=needs("admin"))
async def set_users(request: UsersRequest, cluster: TheCluster, author: Author) -> Started:
    """Choose whether llmgw or the site manages Linux users."""
    return await cluster.store.write(settings.set_users, author, request)


@router.post("/containers", dependencies=needs("admin"))
async def set_containers(request: ContainersRequest, cluster: TheCluster, author: Author) -> Started:
    """Turn container jobs on or off."""
    return await cluster.store.write(settings.set_containers, author, request)


@router.post("/reclaim", dependencies=needs("operator"))
async def reclaim(request: ReclaimRequest, cluster: TheCluster, author: Author) -> Started:
    """Take nodes back from Slurm."""
    return await cluster.store.write(handover.reclaim, author, request)


@router.post("/lend", dependencies=needs("operator"))
async def lend(request: LendRequest, cluster: TheCluster, author: Author) -> Lending:
    """Lend nodes to Slurm, or show what that would do."""
    started, moves = await insight.prepared_with_moves(
        cluster, lambda db: lending.prepare(db, cluster.config, author, request), dry=request.dry_run
    )
    return started.model_copy(
        update={"moves": moves, "operations": [] if request.dry_run else started.operations}
    )


@router.get("/schedules", dependencies=needs("viewer"))
async def list_schedules(cluster: TheCluster) -> list[ScheduleView]:
    """List the lending schedules."""
    return await cluster.store.read(schedules.listing)


@router.post("/schedules", dependencies=needs("operator"))
async def set_schedule(request: ScheduleRequest, cluster: TheCluster, author: Author) -> ScheduleView:
    """Create or replace a lending schedule."""
    return await decisions.commit(cluster.store, schedules.prepare_put, cluster.config, author, request)


@router.delete("/schedules/{name}", dependencies=needs("operator"))
async def delete_schedule(name: str, cluster: TheCluster, author: Author) -> ScheduleView:
    """Delete a lending schedule."""
    return await cluster.store.write(schedules.delete, author, name)
