"""Operations and events."""

import asyncio
from typing import Annotated, Literal

from fastapi import Query, Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheBackend, TheCluster
from llmgw.api.dashboard.pages import filled_in, page_router, render
from llmgw.api.operations import get_operation, with_activity
from llmgw.api.roles import TheCaller, needs
from llmgw.control import cancelling, events, operations
from llmgw.control.models import model_status
from llmgw.control.upgrades import requests as upgrades
from llmgw.proto.actions.inputs import checked
from llmgw.proto.calls import RECONCILE, replica_ref
from llmgw.proto.events import EventQuery, EventView
from llmgw.proto.maintenance import FACILITY
from llmgw.proto.upgrades import UPGRADE
from llmgw.proto.views import OperationView
from llmgw.store import replicas

router = page_router()

ROWS = 100
DETAILED = 20
"""Each transfer that is shown costs a call to Temporal."""
_COPYING = ("InstallEngine", "Replica", "StageWeights", "OnboardNode", UPGRADE.kind)
_STABLE = (
    RECONCILE.kind,
    FACILITY.kind,
    "SlurmSchedule",
    "SlurmAuto",
    "BookedHold",
    "Replica",
    "HoldDomain",
    "SlurmHandover",
    "SlurmCluster",
)
"""Their workflows run for as long as their subjects exist, also while there is nothing to do."""
_ORDER = ("failed", "running", "standing", "cancelled", "done")


def latest(db: Connection, node: str | None = None, model: str | None = None) -> list[EventView]:
    return events.listing(db, EventQuery(node=node, model=model, limit=8))[::-1]


def _listed(db: Connection) -> list[tuple[str, OperationView]]:
    found, serving = [], {replica_ref(each.id).id for each in model_status.serving(replicas.every(db))}
    for each in operations.listing(db):
        if each.state == "running" and each.id in serving:
            found.append(("standing", each))
        elif each.state == "running" and each.kind in _STABLE:
            followed = operations.one(db, each.id)
            found.append(("standing" if followed.state == "done" else followed.state, followed))
        else:
            found.append((each.shown_state, each))
    return sorted(found, key=lambda row: (_ORDER.index(row[0]), -row[1].started_at))


@router.get("/operations", dependencies=needs("viewer"))
async def operations_page(
    request: Request,
    backend: TheBackend,
    q: str = "",
    state: Literal["", "failed", "running", "standing", "cancelled", "done"] = "",
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    every = await backend.cluster.store.read(_listed)
    matching = [
        (shown, each)
        for shown, each in every
        if state in ("", shown) and q.lower() in f"{each.id} {each.author} {each.step}".lower()
    ]
    rows = matching[(page - 1) * ROWS : page * ROWS]
    running = (each for shown, each in rows if shown == "running")
    busy = sorted(running, key=lambda each: each.kind not in _COPYING)[:DETAILED]
    detailed = {
        each.id: each for each in await asyncio.gather(*(with_activity(backend, each) for each in busy))
    }
    return render(
        request,
        "operations.html",
        rows=[(shown, detailed.get(each.id, each)) for shown, each in rows],
        counts={name: sum(shown == name for shown, _ in every) for name in _ORDER},
        left=max(0, len(matching) - page * ROWS),
        temporal=backend.cluster.config.temporal_link,
        q=q,
        state=state,
        page=page,
    )


@router.get("/operation", dependencies=needs("viewer"))
async def operation_page(id: str, request: Request, backend: TheBackend, caller: TheCaller) -> Response:
    operation = await get_operation(id, backend, caller)
    roll = await backend.cluster.store.read(upgrades.last) if id == UPGRADE.id else None
    return render(
        request,
        "operation.html",
        roll=roll,
        cancellable=await backend.cluster.store.read(cancelling.is_offered, id),
        operation=operation,
        parts=[(part.shown_state, part) for part in operation.parts],
        temporal=backend.cluster.config.temporal_link,
    )


@router.get("/events", dependencies=needs("viewer"))
async def events_page(request: Request, cluster: TheCluster) -> Response:
    given = filled_in(request, ("node", "model", "author", "kind", "before"))
    found = await cluster.store.read(events.listing, checked(EventQuery, {**given, "limit": ROWS + 1}))
    return render(request, "events.html", events=found[::-1][:ROWS], more=len(found) > ROWS, given=given)
