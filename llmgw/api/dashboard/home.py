"""The home page: all that someone needs for a first request."""

import asyncio
from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard import client_settings, gateway_address
from llmgw.api.dashboard.pages import HEADERS, page_router, render
from llmgw.api.roles import TheCaller, needs
from llmgw.control.access import own_models, self_service
from llmgw.control.usage import budgets
from llmgw.store import groups, keys

router = page_router()


@router.get("/home", dependencies=needs("user"))
async def home_page(request: Request, cluster: TheCluster, caller: TheCaller, model: str = "") -> Response:
    def read(db: Connection) -> dict[str, Any]:
        return {
            "models": own_models.every(db, caller),
            "groups": groups.of_account(db, caller.login),
            "budgets": budgets.statuses(db, caller.login),
            "offers": self_service.offers(db, caller.login),
            "keys": [key for key in keys.every(db, caller.login) if key.state in ("active", "blocked")],
        }

    found = await cluster.store.read(read)
    gateway = await asyncio.to_thread(gateway_address.find, cluster.config, request.url.hostname or "")
    chosen = min(found["models"], key=lambda each: each.name != model, default=None)
    return render(
        request,
        "home.html",
        gateway=gateway,
        chosen=chosen,
        curl=chosen and client_settings.curl(gateway, chosen),
        clients=chosen and client_settings.by_client(gateway, chosen),
        key_group=chosen and next(iter(chosen.playground_groups), None),
        authority_file=client_settings.AUTHORITY_FILE,
        **found,
    )


@router.get(f"/{client_settings.AUTHORITY_FILE}", dependencies=needs("user"))
async def authority_file(cluster: TheCluster) -> Response:
    # Not a certificate's own type, which some browsers would offer to trust.
    headers = HEADERS | {"Content-Disposition": "attachment"}
    return Response(cluster.authority.certificate, headers=headers, media_type="application/octet-stream")
