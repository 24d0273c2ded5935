"""Usage by key, and traffic by model."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.control.usage.usage_csv import as_csv
from llmgw.proto.names import Name
from llmgw.proto.traffic import Load, TrafficPoint, UsagePoint, UsageView
from llmgw.store import demand, traffic, usage
from llmgw.store.buckets import MOST_POINTS
from llmgw.util.errors import BadInput

router = APIRouter(tags=["usage"])

CHART = 3600.0
Moment = Annotated[float | None, Query(ge=0, lt=2**38, description="Seconds since the epoch.")]
Points = Annotated[int, Query(ge=1, le=MOST_POINTS, description="About how many steps.")]


class CsvResponse(Response):
    """An answer that a browser saves as a CSV file."""

    media_type = "text/csv"


async def _period(since: Moment = None, until: Moment = None) -> tuple[float | None, float | None]:
    if since is not None and until is not None and since > until:
        raise BadInput("--since is later than --until; swap them")
    return since, until


Period = Annotated[tuple[float | None, float | None], Depends(_period)]


def _charted(since: float | None, until: float | None) -> tuple[float, float]:
    end = time.time() if until is None else until
    return end - CHART if since is None else since, end


@router.get("/usage", dependencies=needs("user"))
async def list_usage(
    cluster: TheCluster, caller: TheCaller, period: Period, account: Name | None = None
) -> list[UsageView]:
    """Sum requests and tokens by key and model. The role `user` gets only its own."""
    return await cluster.store.read(usage.totals, *period, visible(caller, account))


@router.get("/usage.csv", dependencies=needs("user"), response_class=CsvResponse)
async def download_usage(
    cluster: TheCluster,
    caller: TheCaller,
    period: Period,
    account: Name | None = None,
    key: Name | None = None,
    model: Name | None = None,
) -> CsvResponse:
    """Give the same sums as a file for a spreadsheet, or those of one key or model."""
    rows = await list_usage(cluster, caller, period, account)
    text = as_csv(dict(row) for row in rows if key in (None, row.key) and model in (None, row.model))
    # Without the mark, Excel reads names in the machine's own code page.
    return CsvResponse(
        text.encode("utf-8-sig"), headers={"Content-Disposition": 'attachment; filename="usage.csv"'}
    )


@router.get("/usage/series", dependencies=needs("user"))
async def chart_usage(
    cluster: TheCluster,
    caller: TheCaller,
    period: Period,
    points: Points = 120,
    account: Name | None = None,
    key: Name | None = None,
    model: Name | None = None,
) -> list[UsagePoint]:
    """Give usage in even steps of time, by default of the last hour."""
    since, until = _charted(*period)
    return await cluster.store.read(usage.series, since, until, points, visible(caller, account), key, model)


@router.get("/traffic", dependencies=needs("viewer"))
async def chart_traffic(
    cluster: TheCluster, period: Period, points: Points = 120, model: Name | None = None
) -> list[TrafficPoint]:
    """Give outcomes, tokens and latencies in even steps of time, by default of the last hour."""
    return await cluster.store.read(traffic.series, model, *_charted(*period), points)


@router.get("/load", dependencies=needs("viewer"))
async def show_load(cluster: TheCluster) -> Load:
    """Give each model's requests in flight and queued, and whether every gateway is heard."""
    return await cluster.store.read(demand.present, time.time())
