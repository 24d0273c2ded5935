"""The engines' builds."""

from fastapi import APIRouter

from llmgw.api.backend import Author, TheCluster
from llmgw.api.roles import needs
from llmgw.control.nodes import installs
from llmgw.proto.installs import BuildChosen, BuildRequest

router = APIRouter(tags=["engines"])


@router.post("/nodes/{id}/engine-build", dependencies=needs("operator"))
async def choose_build(id: str, request: BuildRequest, cluster: TheCluster, author: Author) -> BuildChosen:
    """Choose an engine's build on a node."""
    return await cluster.store.write(installs.choose, cluster.config, author, id, request)
