"""The cache of the server that answers."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control.cache import pruning
from llmgw.proto.cache import CacheView
from llmgw.util.tasks import off_loop

router = APIRouter(tags=["cache"])


@router.get("/cache", dependencies=needs("viewer"))
async def list_cache(cluster: TheCluster) -> CacheView:
    """List what this server's cache holds, and what needs each entry."""
    return await off_loop(lambda: pruning.view(cluster))
