"""Slurm."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control.slurm import schedules, site, status
from llmgw.proto.slurm import (
    ScheduleView,
    SlurmStatus,
)
from llmgw.proto.slurm_site import SiteView

router = APIRouter(prefix="/slurm", tags=["slurm"])


@router.get("", dependencies=needs("viewer"))
async def slurm_status(cluster: TheCluster) -> SlurmStatus:
    """Show Slurm's state and each node's phase."""
    return await cluster.store.read(status.status)


@router.get("/schedules", dependencies=needs("viewer"))
async def list_schedules(cluster: TheCluster) -> list[ScheduleView]:
    """List the lending schedules."""
    return await cluster.store.read(schedules.listing)


@router.get("/config", dependencies=needs("viewer"))
async def slurm_config(cluster: TheCluster) -> SiteView:
    """Show the site's own settings for Slurm."""
    return await cluster.store.read(site.view)
