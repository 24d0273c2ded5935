"""API keys and their usage. The role `user` sees only its own."""

import time
from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard import charts
from llmgw.api.dashboard.charts import PERIODS, POINTS, Period
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.api.usage import download_usage
from llmgw.store import keys as stored
from llmgw.store import usage

router = page_router()

ROWS = 500


@router.get("/keys", dependencies=needs("user"))
async def keys_page(request: Request, cluster: TheCluster, caller: TheCaller, q: str = "") -> Response:
    def read(db: Connection) -> dict[str, Any]:
        every = stored.every(db, visible(caller, None))
        found = [key for key in every if q.lower() in f"{key.name} {key.account or ''} {key.prefix}".lower()]
        found.sort(key=lambda key: (key.state != "active", -key.created_at))
        own = stored.allowance_of(db, caller.login)
        return {
            "keys": found[:ROWS],
            "left": len(found[ROWS:]),
            "allowances": stored.allowances(db) if caller.may("admin") else [own] if own else [],
            "may_create": caller.may("admin") or bool(own and own.keys),
        }

    return render(request, "keys.html", q=q, **await cluster.store.read(read))


@router.get("/usage", dependencies=needs("user"))
async def usage_page(
    request: Request,
    cluster: TheCluster,
    caller: TheCaller,
    period: Period = "24h",
    account: str = "",
    key: str = "",
    model: str = "",
) -> Response:
    whose, since = visible(caller, account or None), time.time() - PERIODS[period]

    def read(db: Connection) -> dict[str, Any]:
        rows = [
            r for r in usage.totals(db, since, None, whose) if key in ("", r.key) and model in ("", r.model)
        ]
        points = usage.series(db, since, None, POINTS, whose, key or None, model or None)
        rows.sort(key=lambda row: -(row.prompt_tokens + row.completion_tokens))
        return {"rows": rows, "charts": charts.of_usage(points)}

    return render(
        request,
        "usage.html",
        period=period,
        all_periods=PERIODS,
        given={"account": account, "key": key, "model": model},
        most_rows=ROWS,
        **await cluster.store.read(read),
    )


@router.get("/usage.csv", dependencies=needs("user"))
async def usage_file(
    cluster: TheCluster,
    caller: TheCaller,
    period: Period = "24h",
    account: str = "",
    key: str = "",
    model: str = "",
) -> Response:
    times = (time.time() - PERIODS[period], None)
    return await download_usage(cluster, caller, times, account or None, key or None, model or None)
