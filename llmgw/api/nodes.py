"""Nodes."""

from fastapi import APIRouter

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import needs
from llmgw.control.maintenance import claims
from llmgw.control.nodes import membership, onboarding, removal
from llmgw.control.servers import server_id
from llmgw.proto.base import Message
from llmgw.proto.facility import Domain
from llmgw.proto.onboarding import Adding, AddRequest, FabricAnswer
from llmgw.proto.slurm import Started
from llmgw.proto.views import CordonRequest, IssuedNode, IssueRequest, NodeView

router = APIRouter(tags=["nodes"])


class RemovedNode(Message):
    removed: str


@router.get("/nodes", dependencies=needs("viewer"))
async def list_nodes(cluster: TheCluster, domain: Domain | None = None) -> list[NodeView]:
    """List the nodes, or those of one domain."""
    return await cluster.store.read(membership.views, cluster.config, domain)


@router.post("/nodes/issue", dependencies=needs("admin"))
async def issue_certificate(request: IssueRequest, cluster: TheCluster, author: Author) -> IssuedNode:
    """Sign a node's request for a certificate."""
    return await cluster.store.write(membership.issue, cluster, author, request)


@router.post("/nodes/add", dependencies=needs("admin"))
async def add_nodes(request: AddRequest, cluster: TheCluster, author: Author) -> list[Adding]:
    """Add machines over ssh."""
    here = server_id(cluster.config) if cluster.store.shared else None
    return await cluster.store.write(onboarding.add, author, request, here)


@router.post("/nodes/fabrics", dependencies=needs("admin"))
async def name_fabrics(answer: FabricAnswer, cluster: TheCluster, author: Author) -> FabricAnswer:
    """Name the fabrics that a new node asks about."""
    await cluster.store.write(onboarding.name_fabrics, author, answer)
    return answer


@router.delete("/nodes/{id}", dependencies=needs("admin"))
async def remove_node(id: str, cluster: TheCluster, author: Author) -> RemovedNode:
    """Remove a node that is lost, and revoke its certificate."""
    await removal.remove_lost(cluster, author, id)
    return RemovedNode(removed=id)


@router.post("/nodes/{id}/uninstall", dependencies=needs("admin"))
async def uninstall_node(id: str, cluster: TheCluster, author: Author) -> Started:
    """Drain a node, take llmgw off its machine, and remove it."""
    return await cluster.store.write(removal.uninstall, cluster.config, author, id)


@router.post("/nodes/{id}/cordon", dependencies=needs("operator"))
async def cordon(id: str, request: CordonRequest, cluster: TheCluster, author: Author) -> NodeView:
    """Keep new replicas off a node."""
    await cluster.store.write(claims.cordon, author, id, request.reason)
    return await cluster.store.read(membership.view, cluster.config, id)


@router.post("/nodes/{id}/uncordon", dependencies=needs("operator"))
async def uncordon(id: str, cluster: TheCluster, author: Author) -> NodeView:
    """Lift an operator's cordon or drain."""
    await cluster.store.write(claims.uncordon, author, id)
    return await cluster.store.read(membership.view, cluster.config, id)
