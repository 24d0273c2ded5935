"""Token budgets. A viewer sees all of them, and everyone those that hold for them."""

from fastapi import APIRouter

from llmgw.api.backend import TheCluster
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.control.usage import budgets
from llmgw.proto.budgets import BudgetStatus
from llmgw.proto.names import Name

router = APIRouter(tags=["usage"])


@router.get("/budgets", dependencies=needs("user"))
async def list_budgets(
    cluster: TheCluster, caller: TheCaller, account: Name | None = None
) -> list[BudgetStatus]:
    """List token budgets with what is spent. The role `user` gets only its own, its keys' and its groups'."""
    return await cluster.store.read(budgets.statuses, visible(caller, account))
