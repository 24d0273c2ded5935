"""The Usage page: what to charge each key, account or group. The role `user` sees only its own."""

import heapq
import time
from datetime import date, timedelta
from typing import Annotated, Any, get_args

from fastapi import Query, Request
from pydantic import BaseModel, BeforeValidator, Field
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard import charts
from llmgw.api.dashboard.charts import PERIODS, POINTS, Period
from llmgw.api.dashboard.pages import ROWS, page_router, render
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.api.usage import csv_of
from llmgw.control.usage import chargeback
from llmgw.control.usage.usage_csv import AMOUNTS, HOW_MEASURED, NAMES, TOKENS
from llmgw.proto.accounts import Caller
from llmgw.proto.chargeback import NOBODY, By, Only
from llmgw.store import usage
from llmgw.util.errors import BadInput

router = page_router()

LONG_PERIOD, POINTS_IF_LONG = 92 * 86400, 24
_FILTERS = ("group", "account", "key", "model")
_Day = Annotated[
    Annotated[date, Field(gt=date(1970, 1, 1), lt=date(9000, 1, 1))] | None,
    BeforeValidator(lambda day: day or None),
]


def _start_of(day: date) -> float:
    return time.mktime(day.timetuple())


class Choice(BaseModel):
    """What the page's address asks for. Days are those of the server's time zone, and replace `period`."""

    by: By = "key"
    period: Period = "24h"
    first: _Day = None
    last: _Day = None
    group: str = ""
    account: str = ""
    key: str = ""
    model: str = ""

    def times(self) -> tuple[float, float | None]:
        if self.last and (not self.first or self.first > self.last):
            raise BadInput("choose a first day that is no later than the last")
        if not self.first:
            return time.time() - PERIODS[self.period], None
        return _start_of(self.first), _start_of(self.last + timedelta(days=1)) if self.last else None

    def filters(self, caller: Caller) -> Only:
        account = visible(caller, self.account or None)
        return Only(account=account, group=self.group or None, key=self.key or None, model=self.model or None)


def _months() -> dict[str, dict[str, date | None]]:
    first = date.today().replace(day=1)
    last = first - timedelta(days=1)
    return {
        "This month": {"first": first, "last": None},
        "Last month": {"first": last.replace(day=1), "last": last},
    }


def _size(row: dict[str, Any]) -> tuple[float, int]:
    return row["gpu_hours"], row["prompt_tokens"] + row["completion_tokens"]


@router.get("/usage", dependencies=needs("user"))
async def usage_page(
    request: Request, cluster: TheCluster, caller: TheCaller, choice: Annotated[Choice, Query()]
) -> Response:
    (since, until), filters = choice.times(), choice.filters(caller)

    def read(db: Connection) -> dict[str, Any]:
        rows = chargeback.report(db, choice.by, since, until, **filters)
        end = min(until or time.time(), time.time())
        steps = POINTS if end - since < LONG_PERIOD else POINTS_IF_LONG
        points = usage.series(db, since, end, steps, **filters)
        return {
            "rows": heapq.nlargest(ROWS, rows, key=_size),
            "left": len(rows[ROWS:]),
            "total": {name: sum(row[name] for row in rows) for name in (*TOKENS, *AMOUNTS)},
            "charts": charts.of_usage(points),
        }

    return render(
        request,
        "usage.html",
        choice=choice,
        given=choice.model_dump(exclude_defaults=True),
        filters=_FILTERS,
        names=NAMES[choice.by],
        all_by=get_args(By),
        all_periods=PERIODS,
        months=_months(),
        zone=time.strftime("%Z"),
        nobody=NOBODY,
        how_measured=HOW_MEASURED,
        **await cluster.store.read(read),
    )


@router.get("/usage.csv", dependencies=needs("user"))
async def usage_file(cluster: TheCluster, caller: TheCaller, choice: Annotated[Choice, Query()]) -> Response:
    return await cluster.store.read(csv_of, choice.by, *choice.times(), **choice.filters(caller))
