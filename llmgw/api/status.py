"""What needs attention."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control.attention import checks
from llmgw.proto.views import ProblemView

router = APIRouter(tags=["status"])


@router.get("/status", dependencies=needs("viewer"))
async def list_problems(cluster: TheCluster) -> list[ProblemView]:
    """List what needs attention, worst first. The list is empty when all is well."""
    return [problem.view() for problem in await cluster.store.read(checks.listing, cluster)]
