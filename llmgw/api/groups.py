"""Groups. A viewer sees all of them, and everyone sees their own."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.proto.groups import GroupView
from llmgw.store import groups

router = APIRouter(tags=["groups"])


@router.get("/groups", dependencies=needs("user"))
async def list_groups(cluster: TheCluster, caller: TheCaller) -> list[GroupView]:
    """List the groups. The role `user` gets only its own."""
    return await cluster.store.read(groups.views, visible(caller, None))
