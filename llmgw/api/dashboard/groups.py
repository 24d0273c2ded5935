"""The Groups page."""

from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import ROWS, page_router, render
from llmgw.api.roles import TheCaller, needs
from llmgw.control.usage import budgets
from llmgw.store import groups

router = page_router()


@router.get("/groups", dependencies=needs("viewer"))
async def groups_page(request: Request, cluster: TheCluster, caller: TheCaller, q: str = "") -> Response:
    def read(db: Connection) -> dict[str, Any]:
        found = [group for group in groups.views(db) if q.lower() in group.name.lower()]
        others = groups.not_set_up(db) if caller.may("admin") else {}
        return {
            "groups": found,
            "budgets": {each.name: each for each in budgets.of_groups(db)},
            "others": [(name, size) for name, size in others.items() if q.lower() in name.lower()],
        }

    return render(request, "groups.html", q=q, most_rows=ROWS, **await cluster.store.read(read))
