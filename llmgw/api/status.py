"""What needs attention: the list that heads the dashboard's Cluster page."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard import attention, overview
from llmgw.api.roles import needs
from llmgw.proto.views import ProblemView

router = APIRouter(tags=["status"])


@router.get("/status", dependencies=needs("viewer"))
async def list_problems(cluster: TheCluster) -> list[ProblemView]:
    """List what needs attention, worst first. The list is empty when all is well."""
    seen = await cluster.store.read(overview.read, cluster)
    return [problem.view() for problem in attention.problems(seen)]
