"""A restore that waits: what differs from its backup, and an admin's confirmation."""

from fastapi import Request
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.roles import needs
from llmgw.control.restore import waiting

router = page_router()


@router.get("/restore", dependencies=needs("viewer"))
async def restore_page(request: Request, cluster: TheCluster) -> Response:
    return render(request, "restore.html", restore=await cluster.store.read(waiting.view))
