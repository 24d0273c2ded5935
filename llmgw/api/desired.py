"""The cluster as one file."""

from fastapi import APIRouter
from starlette.responses import JSONResponse

from llmgw.api.backend import TheCluster
from llmgw.api.roles import TheCaller, needs
from llmgw.control.desired import reading
from llmgw.proto.desired import ClusterFile

router = APIRouter(tags=["desired-state"])


@router.get("/desired-state", dependencies=needs("viewer"), response_model=ClusterFile)
async def get_desired_state(cluster: TheCluster, caller: TheCaller) -> JSONResponse:
    """Show all that operators have asked for, with no secret, as a body that can be posted back.

    Only an admin gets groups, accounts and allowances, and a viewer gets no engine's arguments.
    """
    return JSONResponse(await cluster.store.read(reading.desired_state, cluster.config, caller))
