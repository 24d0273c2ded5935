"""The pages of models, their placement and their logs."""

import time
from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheBackend, TheCluster
from llmgw.api.dashboard import charts, pace
from llmgw.api.dashboard.charts import PERIODS, POINTS, Period
from llmgw.api.dashboard.history import latest
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.operations import get_operation
from llmgw.api.roles import TheCaller, needs
from llmgw.control.models import logs, model_status
from llmgw.control.planning import insight
from llmgw.proto.actions.inputs import checked
from llmgw.proto.traffic import ModelTraffic, Pace
from llmgw.proto.views import LogsRequest, ReplicaView
from llmgw.store import demand, models, replica_logs, replicas, traffic
from llmgw.util.errors import NotFound, did_you_mean

router = page_router()

_WORST_FIRST = ("failed", "unplaced")


def _replicas(db: Connection, model: str) -> list[ReplicaView]:
    found = map(model_status.replica_view, replicas.of_model(db, model))
    return sorted(found, key=lambda replica: replica.state == "serving")


@router.get("/models", dependencies=needs("viewer"))
async def models_page(request: Request, cluster: TheCluster, period: Period = "1h", q: str = "") -> Response:
    def read(db: Connection) -> dict[str, Any]:
        now = time.time()
        found = [
            each for each in model_status.model_views(db) if q.lower() in f"{each.name} {each.source}".lower()
        ]
        return {
            "models": sorted(found, key=lambda model: model.state not in _WORST_FIRST),
            "load": demand.present(db, now),
            "charts": charts.of_traffic(traffic.series(db, None, now - PERIODS[period], points=POINTS)),
        }

    found = await cluster.store.read(read)
    return render(request, "models.html", period=period, all_periods=PERIODS, q=q, **found)


@router.get("/model", dependencies=needs("viewer"))
async def model_page(
    name: str, request: Request, backend: TheBackend, caller: TheCaller, period: Period = "1h"
) -> Response:
    def read(db: Connection) -> dict[str, Any]:
        now, views = time.time(), {each.name: each for each in model_status.model_views(db)}
        if name not in views:
            raise NotFound(f"there is no model {name[:200]!r}{did_you_mean(name, views)}")
        stored, points = models.get(db, name), traffic.series(db, name, now - PERIODS[period], points=POINTS)
        assert stored is not None
        weights = models.version(db, name, stored.version).weights
        sums = ModelTraffic().plus(*points)
        return {
            "model": views[name],
            "previous": stored.previous,
            "chats": weights is None or weights.task == "generate",
            "replicas": _replicas(db, name),
            "load": demand.present(db, now),
            "sums": sums,
            "pace": sums.pace or Pace(),
            "verdict": pace.verdict(sums.pace or Pace()),
            "pace_charts": pace.charts_of(points),
            "charts": charts.of_traffic(points),
            "events": latest(db, model=name),
        }

    found = await backend.cluster.store.read(read)
    state = found["model"].state
    under_way = await get_operation(model_status.operation_id(name), backend, caller)
    # Only then: it plans the whole fleet, and this page is fetched every few seconds.
    unplaced = (await insight.explanation(backend.cluster, name)).unplaced if state == "unplaced" else []
    return render(
        request,
        "model.html",
        period=period,
        all_periods=PERIODS,
        parts=under_way.parts,
        unplaced=unplaced,
        **found,
    )


@router.get("/placement", dependencies=needs("viewer"))
async def placement_page(name: str, request: Request, cluster: TheCluster) -> Response:
    return render(request, "placement.html", explanation=await insight.explanation(cluster, name))


@router.get("/logs", dependencies=needs("operator"))
async def logs_page(target: str, request: Request, cluster: TheCluster) -> Response:
    """One replica at a time, because each read is a connection to its node."""

    def read(db: Connection) -> tuple[str, list[ReplicaView]]:
        if (replica := replicas.get(db, target)) is None:
            # A failed replica's log outlasts the replica.
            return replica_logs.model_of(db, target) or target, _replicas(db, target)
        # One that a node brought with it belongs to no model.
        stray = replica.version == replicas.STRAY
        return replica.model, [model_status.replica_view(replica)] if stray else _replicas(db, replica.model)

    checked(LogsRequest, {"target": target})
    model, siblings = await cluster.store.read(read)
    shown = next((each for each in siblings if each.id == target), siblings[0] if siblings else None)
    found = await logs.read(cluster, LogsRequest(target=shown.id if shown else target))
    log = found[0] if found else None
    return render(request, "logs.html", model=model, siblings=siblings, shown=shown, log=log)
