"""The request log. The role `user` sees only its own requests."""

import time
from datetime import datetime
from functools import partial

from fastapi import Request
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import filled_in, page_router, render
from llmgw.api.request_log import list_requests, show_coverage
from llmgw.api.roles import TheCaller, needs
from llmgw.proto.actions.inputs import checked
from llmgw.proto.request_log import RequestQuery
from llmgw.util.errors import BadInput

router = page_router()

ROWS = 100
_FILTERS = ("id", "account", "key", "model", "status", "failed", "since", "until", "before")


def _query(given: dict[str, str]) -> RequestQuery:
    """Times are in the server's zone, as all that the dashboard shows."""
    fields: dict[str, object] = {**given, "limit": ROWS + 1}
    for name in given.keys() & {"since", "until"}:
        try:
            fields[name] = max(datetime.fromisoformat(given[name]).timestamp(), 0.0)
        except (ValueError, OverflowError, OSError):
            raise BadInput(f"{name}: write a time as in 2026-03-01T14:00") from None
    return checked(RequestQuery, fields)


@router.get("/requests", dependencies=needs("user"))
async def requests_page(request: Request, cluster: TheCluster, caller: TheCaller) -> Response:
    given = filled_in(request, _FILTERS)
    page = partial(render, request, "requests.html", given=given, zone=time.strftime("%Z"))
    try:
        query = _query(given)
        found = await list_requests(query, cluster, caller)
    except BadInput as error:
        # The form stays, since it asks again at each key and a half-typed id is no mistake yet.
        return page(requests=[], more=False, notes=[str(error)])
    if more := len(found) > ROWS:
        query = query.model_copy(update={"since": found[-1].at})
    notes = [] if found and query.id else (await show_coverage(query, cluster, caller)).notes
    return page(requests=found[:ROWS], more=more, notes=notes)
