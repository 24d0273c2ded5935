"""Nodes."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control.nodes import membership
from llmgw.proto.facility import Domain
from llmgw.proto.views import NodeView

router = APIRouter(tags=["nodes"])


@router.get("/nodes", dependencies=needs("viewer"))
async def list_nodes(cluster: TheCluster, domain: Domain | None = None) -> list[NodeView]:
    """List the nodes, or those of one domain."""
    return await cluster.store.read(membership.views, cluster.config, domain)
