"""The Slurm page: who had the GPUs, lending by demand, the weekly schedule, and each node's phase."""

import time

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard import charts
from llmgw.api.dashboard.charts import PERIODS, Period
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.roles import needs
from llmgw.control.slurm import schedules, status
from llmgw.proto.slurm import Window
from llmgw.store import buckets, gpu_history
from llmgw.store import slurm as stored
from llmgw.util.readable import naturally

router = page_router()

PHASES = ("unknown", "lending", "reclaiming", "lent", "llmgw")
_WEEK = 7 * 24
_SAMPLES_A_POINT = 12
"""An open page reads its samples again every few seconds, so a long period leaves some out."""


def week_of(window: Window) -> list[tuple[float, float]]:
    """Where each opening starts and how long it lasts, in percent of a week that begins on Monday."""
    opens, closes = (moment.hour + moment.minute / 60 for moment in (window.opens, window.closes))
    length, spans = (closes - opens) % 24 or 24, []
    for day in window.days:
        start = day * 24 + opens
        spans.append((start, min(length, _WEEK - start)))
        spans += [(0, start + length - _WEEK)] if start + length > _WEEK else []
    return [(round(100 * start / _WEEK, 2), round(100 * hours / _WEEK, 2)) for start, hours in spans]


def _gpu_chart(db: Connection, period: Period) -> charts.Chart:
    now = time.time()
    steps = buckets.grid(now - PERIODS[period], now, charts.GPU_POINTS, gpu_history.STEP)
    every = max(gpu_history.STEP, buckets.floor(steps.step / _SAMPLES_A_POINT, gpu_history.STEP))
    return charts.of_gpus(gpu_history.between(db, steps.start, now, every), steps)


@router.get("/slurm", dependencies=needs("viewer"))
async def slurm_page(
    request: Request, cluster: TheCluster, q: str = "", phase: str = "", period: Period = "24h"
) -> Response:
    found, listed, known, gpus = await cluster.store.read(
        lambda db: (status.status(db), schedules.listing(db), stored.schedules(db), _gpu_chart(db, period))
    )
    shown = [
        node
        for node in found.nodes
        if phase in ("", node.phase) and q.lower() in f"{node.node} {node.slurm_state} {node.error}".lower()
    ]
    return render(
        request,
        "slurm.html",
        slurm=found,
        nodes=sorted(
            shown, key=lambda node: (not node.error, PHASES.index(node.phase), naturally(node.node))
        ),
        phases={name: sum(node.phase == name for node in found.nodes) for name in PHASES[::-1]},
        schedules=listed,
        weeks={name: week_of(each.window) for name, each in known.items()},
        gpus=gpus,
        period=period,
        all_periods=PERIODS,
        q=q,
        phase=phase,
    )
