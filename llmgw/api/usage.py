"""Usage by key, account and group, and traffic by model."""

import time
import unicodedata
from typing import Annotated, Unpack

from fastapi import APIRouter, Depends, Query
from pydantic_core import to_json
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.control.usage import chargeback
from llmgw.control.usage.usage_csv import as_csv
from llmgw.proto.chargeback import By, Charge, Only
from llmgw.proto.names import Name
from llmgw.proto.traffic import Load, TrafficPoint, UsagePoint, UsageView
from llmgw.store import demand, traffic, usage
from llmgw.store.buckets import MOST_POINTS
from llmgw.util.times import check_period

router = APIRouter(tags=["usage"])

CHART = 3600.0
Moment = Annotated[float | None, Query(ge=0, lt=2**38, description="Seconds since the epoch.")]
Points = Annotated[int, Query(ge=1, le=MOST_POINTS, description="About how many steps.")]


class CsvResponse(Response):
    """An answer that a browser saves as a CSV file."""

    media_type = "text/csv"


async def _period(since: Moment = None, until: Moment = None) -> tuple[float | None, float | None]:
    check_period(since, until)
    return since, until


Period = Annotated[tuple[float | None, float | None], Depends(_period)]


def _charted(since: float | None, until: float | None) -> tuple[float, float]:
    end = time.time() if until is None else until
    return end - CHART if since is None else since, end


async def _filters(
    caller: TheCaller,
    account: Name | None = None,
    group: Annotated[str | None, Query(min_length=1, max_length=400)] = None,
    key: Name | None = None,
    model: Name | None = None,
) -> Only:
    group = group and unicodedata.normalize("NFC", group).strip()
    return {"account": visible(caller, account), "group": group, "key": key, "model": model}


Filters = Annotated[Only, Depends(_filters)]


def csv_of(
    db: Connection, by: By | None, since: float | None, until: float | None, **only: Unpack[Only]
) -> CsvResponse:
    if by:
        rows = chargeback.report(db, by, since, until, **only)
    else:
        rows = [dict(row) for row in usage.totals(db, since, until, **only)]
    # Without the mark, Excel reads names in the machine's own code page.
    return CsvResponse(
        as_csv(rows, by).encode("utf-8-sig"),
        headers={"Content-Disposition": 'attachment; filename="usage.csv"'},
    )


@router.get("/usage", dependencies=needs("user"))
async def list_usage(cluster: TheCluster, period: Period, filters: Filters) -> list[UsageView]:
    """Sum requests and tokens by key and model. The role `user` gets only its own."""
    return await cluster.store.read(usage.totals, *period, **filters)


@router.get("/usage/report", dependencies=needs("user"), response_model=list[Charge])
async def report_usage(cluster: TheCluster, period: Period, filters: Filters, by: By = "group") -> Response:
    """Sum requests, tokens, GPU-hours and kWh by key, account or group. The role `user` gets only its own."""
    rows = await cluster.store.read(chargeback.report, by, *period, **filters)
    return Response(to_json(rows), media_type="application/json")


@router.get("/usage.csv", dependencies=needs("user"), response_class=CsvResponse)
async def download_usage(
    cluster: TheCluster, period: Period, filters: Filters, by: By | None = None
) -> CsvResponse:
    """Give the sums by key and model as a file for a spreadsheet, or with `by`, the report."""
    return await cluster.store.read(csv_of, by, *period, **filters)


@router.get("/usage/series", dependencies=needs("user"))
async def chart_usage(
    cluster: TheCluster, period: Period, filters: Filters, points: Points = 120
) -> list[UsagePoint]:
    """Give usage in even steps of time, by default of the last hour."""
    return await cluster.store.read(usage.series, *_charted(*period), points, **filters)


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
