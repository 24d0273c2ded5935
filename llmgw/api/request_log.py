"""The request log. A viewer sees all of it, and everyone sees their own requests."""

from typing import Annotated

from fastapi import APIRouter, Query

from llmgw.api.backend import TheCluster
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.control.usage import request_views
from llmgw.proto.request_log import Coverage, RequestQuery, RequestView

router = APIRouter(tags=["requests"])

TheQuery = Annotated[RequestQuery, Query()]


@router.get("/requests", dependencies=needs("user"))
async def list_requests(query: TheQuery, cluster: TheCluster, caller: TheCaller) -> list[RequestView]:
    """List the newest requests that match, newest first. The role `user` gets only its own."""
    own = query.model_copy(update={"account": visible(caller, query.account)})
    return await request_views.listing(cluster, own)


@router.get("/requests/coverage", dependencies=needs("user"))
async def show_coverage(query: TheQuery, cluster: TheCluster, caller: TheCaller) -> Coverage:
    """Say where the log begins, and how many requests it lacks in the period of the same query."""
    return await request_views.coverage(cluster, query, with_strangers=caller.may("viewer"))
