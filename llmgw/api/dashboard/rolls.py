"""The latest roll. Only admins see what its scripts have printed."""

from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.roles import TheCaller, needs
from llmgw.control.rolls import requests
from llmgw.store import rolls, scripts

router = page_router()

MOST_OUTPUTS = 4


@router.get("/roll", dependencies=needs("viewer"))
async def roll_page(request: Request, cluster: TheCluster, caller: TheCaller, node: str = "") -> Response:
    def read(db: Connection) -> dict[str, Any]:
        if rolls.last(db) is None:
            return {"roll": None, "outputs": {}}
        roll = requests.last(db)
        shown = [node] if node else [each.node for each in roll.nodes if each.state in ("failed", "running")]
        allowed = shown[:MOST_OUTPUTS] if caller.may("admin") else []
        return {"roll": roll, "outputs": {id: scripts.outputs(db, id) for id in allowed}}

    return render(request, "roll.html", **await cluster.store.read(read))
