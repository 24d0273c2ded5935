"""The Cluster and Node pages."""

import asyncio
from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import RedirectResponse, Response

from llmgw.api import origins
from llmgw.api.backend import TheBackend, TheCluster
from llmgw.api.dashboard import attention, overview
from llmgw.api.dashboard.history import latest
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.dashboard.wording import url
from llmgw.api.operations import with_activity
from llmgw.api.roles import TheCaller, needs
from llmgw.control import operations
from llmgw.control.attention.maintenance import is_over
from llmgw.control.nodes import membership
from llmgw.proto.calls import install_ref
from llmgw.proto.names import BUILDS, ENGINES
from llmgw.store import nodes as stored_nodes
from llmgw.store import operations as stored_operations

router = page_router()


@router.get("", dependencies=needs("user"))
async def cluster_page(
    request: Request, cluster: TheCluster, caller: TheCaller, q: str = "", who: str = ""
) -> Response:
    if not caller.may("viewer"):
        return RedirectResponse(url("/home"), 303)
    if not hasattr(state := request.app.state, "overview"):
        state.overview = overview.Shared()
    refreshing = origins.is_refresh(request)
    seen = await (state.overview.read(cluster) if refreshing else cluster.store.read(overview.read, cluster))
    return await asyncio.to_thread(
        render,
        request,
        "cluster.html",
        seen=seen,
        racks=seen.racks(q, who),
        problems=seen.problems,
        page_of=attention.page,
        button_for=attention.button,
        holder_names=overview.HOLDERS,
        is_over=is_over,
        q=q,
        who=who,
    )


@router.get("/nodes/{id}", dependencies=needs("viewer"))
async def node_page(id: str, request: Request, backend: TheBackend) -> Response:
    cluster = backend.cluster

    def read(db: Connection) -> dict[str, Any]:
        (tile,) = overview.tiles_of(db, [membership.view(db, cluster.config, id)])
        node = stored_nodes.require(db, id)
        busy = [name for name, each in tile.node.engines.items() if each.state in ("installing", "failed")]
        refs = {name: install_ref(id, name).id for name in ENGINES if name in busy}
        return {
            "tile": tile,
            "machine": node.machine,
            "load": node.load,
            "draws": {gpu.index: gpu.power_draw for gpu in node.load.gpus},
            "installs": {
                n: operations.one(db, ref) for n, ref in refs.items() if stored_operations.get(db, ref)
            },
            "events": latest(db, node=id),
        }

    found = await cluster.store.read(read)
    found["installs"] = {name: await with_activity(backend, each) for name, each in found["installs"].items()}
    return render(request, "node.html", all_builds=BUILDS, **found)
