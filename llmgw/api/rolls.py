"""The latest roll, and what its scripts have printed."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control.rolls import requests
from llmgw.proto.rolls import NodeOutput, RollView

router = APIRouter(tags=["nodes"])


@router.get("/roll", dependencies=needs("viewer"))
async def get_roll(cluster: TheCluster) -> RollView:
    """Show the latest roll, node by node."""
    return await cluster.store.read(requests.last)


@router.get("/roll/output/{id}", dependencies=needs("admin"))
async def get_roll_output(id: str, cluster: TheCluster) -> NodeOutput:
    """Show the end of what a node's last scripts have printed."""
    return await cluster.store.read(requests.output, id)
