"""Every route under /admin but signing in and out."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from llmgw.api.dashboard import (
    accounts,
    budgets,
    fleet,
    groups,
    history,
    home,
    keys,
    models,
    playground,
    request_log,
    restore,
    rolls,
    slurm,
    usage,
)
from llmgw.api.dashboard.dialogs import catalog
from llmgw.api.dashboard.pages import EDITION, STATIC
from llmgw.util.errors import NotFound

router = APIRouter(include_in_schema=False)
for part in (
    fleet,
    models,
    playground,
    slurm,
    history,
    keys,
    usage,
    accounts,
    groups,
    budgets,
    home,
    restore,
    rolls,
    request_log,
    catalog,
):
    router.include_router(part.router)


@router.get("/admin/static/{name}")
async def static_file(name: str, request: Request) -> Response:
    if name not in STATIC:
        raise NotFound("there is no such file")
    content, kind = STATIC[name]
    # During an upgrade, another server's page may ask this one for an edition that it does not have.
    caching = "public, max-age=31536000, immutable" if request.url.query == EDITION else "no-store"
    return Response(content, headers={"Cache-Control": caching}, media_type=kind)
