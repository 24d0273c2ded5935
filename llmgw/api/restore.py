"""A restore that waits for an operator."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control.restore import waiting
from llmgw.proto.restore import RestoreView

router = APIRouter(tags=["restore"])


@router.get("/restore", dependencies=needs("viewer"))
async def show_restore(cluster: TheCluster) -> RestoreView:
    """Say whether a restore waits, and how the nodes differ from its backup."""
    return await cluster.store.read(waiting.view)
