"""The Budgets page. The role `user` sees only those that hold for it."""

from fastapi import Request
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import ROWS, page_router, render
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.control.usage import budgets

router = page_router()


@router.get("/budgets", dependencies=needs("user"))
async def budgets_page(request: Request, cluster: TheCluster, caller: TheCaller, q: str = "") -> Response:
    every = await cluster.store.read(budgets.statuses, visible(caller, None))
    found = [each for each in every if q.lower() in f"{each.kind} {each.name} {each.account or ''}".lower()]
    found.sort(key=lambda each: each.left / (each.tokens or 1))
    return render(request, "budgets.html", q=q, budgets=found[:ROWS], left=len(found[ROWS:]))
