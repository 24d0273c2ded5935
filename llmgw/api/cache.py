"""The cache of the server that answers."""

from fastapi import APIRouter

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import needs
from llmgw.control.cache import pruning
from llmgw.proto.cache import CacheView, Pruned, PruneRequest, RemoveRequest
from llmgw.util.tasks import off_loop

router = APIRouter(tags=["cache"])


@router.get("/cache", dependencies=needs("viewer"))
async def list_cache(cluster: TheCluster) -> CacheView:
    """List what this server's cache holds, and what needs each entry."""
    return await off_loop(lambda: pruning.view(cluster))


@router.post("/cache/prune", dependencies=needs("operator"))
async def prune_cache(request: PruneRequest, cluster: TheCluster, author: Author) -> Pruned:
    """Remove what no model or rollback needs, except only copies."""
    return await off_loop(lambda: pruning.prune(cluster, author, dry_run=request.dry_run))


@router.post("/cache/remove", dependencies=needs("admin"))
async def remove_from_cache(request: RemoveRequest, cluster: TheCluster, author: Author) -> Pruned:
    """Remove entries that nothing needs, also if they are only copies."""
    return await off_loop(lambda: pruning.remove(cluster, author, request))
