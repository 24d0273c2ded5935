"""API keys. The role `user` sees only its own."""

from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import ROWS, page_router, render
from llmgw.api.keys import visible, visible_allowances
from llmgw.api.roles import TheCaller, needs
from llmgw.control.access import self_service
from llmgw.store import keys as stored

router = page_router()


@router.get("/keys", dependencies=needs("user"))
async def keys_page(request: Request, cluster: TheCluster, caller: TheCaller, q: str = "") -> Response:
    def read(db: Connection) -> dict[str, Any]:
        every = stored.every(db, visible(caller, None))
        found = [
            key
            for key in every
            if q.lower() in f"{key.name} {key.account or ''} {key.group or ''} {key.prefix}".lower()
        ]
        found.sort(key=lambda key: (key.state != "active", -key.created_at))
        return {
            "keys": found[:ROWS],
            "left": len(found[ROWS:]),
            "allowances": visible_allowances(db, caller),
            "may_create": caller.may("admin") or bool(self_service.offers(db, caller.login)),
        }

    return render(request, "keys.html", q=q, **await cluster.store.read(read))
