"""Temporal's web UI. Whoever may use it can start any activity on any node, so it is for admins."""

import httpx
from fastapi import APIRouter, Request
from starlette.background import BackgroundTask
from starlette.responses import RedirectResponse, Response, StreamingResponse

from llmgw.api import cookies, origins
from llmgw.api.access import SAFE_METHODS, TEMPORAL_FRAME
from llmgw.api.backend import TheBackend
from llmgw.api.roles import TheCaller, needs
from llmgw.control import events
from llmgw.util.errors import NotFound, Unavailable

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"]
_HOP_BY_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"trailer", b"upgrade"}

router = APIRouter(include_in_schema=False, dependencies=needs("admin"))


def _forwarded(request: Request) -> list[tuple[bytes, bytes]]:
    """Without llmgw's own credentials."""
    headers = [
        pair for pair in request.headers.raw if pair[0] not in _HOP_BY_HOP | {b"authorization", b"cookie"}
    ]
    jar = (each.strip() for each in "; ".join(request.headers.getlist("cookie")).split(";"))
    theirs = "; ".join(each for each in jar if each and not each.startswith(cookies.PREFIX))
    return [*headers, (b"cookie", theirs.encode("latin-1"))] if theirs else headers


@router.get("/temporal")
async def temporal_home() -> Response:
    return RedirectResponse("/temporal/", 303)


@router.api_route("/temporal/{rest:path}", methods=_METHODS)
async def temporal_ui(request: Request, backend: TheBackend, caller: TheCaller) -> Response:
    if (config := backend.cluster.config).temporal:
        if link := config.temporal_link():
            return RedirectResponse(link, 303)
        raise NotFound(
            "this cluster uses your own Temporal; set `temporal.ui` in server.yaml to link to its UI"
        )
    target = origins.path_and_query(request)
    if request.scope["path"] == TEMPORAL_FRAME:
        # The UI's server strips its public path from each request, yet expects it on this one route.
        target = b"/temporal" + target
    inner = httpx.Request(
        request.method,
        httpx.URL("http://temporal", raw_path=target),
        headers=_forwarded(request),
        content=await request.body(),
    )
    if request.method not in SAFE_METHODS:
        await backend.cluster.store.write(
            events.through_temporal_ui, caller.login, request.method, request.url.path
        )
    transport = httpx.AsyncHTTPTransport(uds=backend.temporal_ui_socket, verify=False)
    try:
        answer = await transport.handle_async_request(inner)
    except httpx.TransportError:
        await transport.aclose()
        raise Unavailable("Temporal's web UI is not up yet; try again in a moment") from None
    response = StreamingResponse(
        answer.aiter_raw(), answer.status_code, background=BackgroundTask(transport.aclose)
    )
    own = _HOP_BY_HOP | {b"date", b"server"}
    response.raw_headers = [
        (name.lower(), value) for name, value in answer.headers.raw if name.lower() not in own
    ]
    return response
