"""The latest upgrade of the nodes."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control.upgrades import requests
from llmgw.proto.upgrades import UpgradeView

router = APIRouter(tags=["nodes"])


@router.get("/upgrade", dependencies=needs("viewer"))
async def get_upgrade(cluster: TheCluster) -> UpgradeView:
    """Show the latest upgrade, node by node."""
    return await cluster.store.read(requests.last)
