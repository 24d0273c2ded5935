"""The audit trail, and the system's own events."""

from typing import Annotated

from fastapi import APIRouter, Query

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.control import events
from llmgw.proto.events import EventQuery, EventView

router = APIRouter(tags=["events"])


@router.get("/events", dependencies=needs("viewer"))
async def list_events(query: Annotated[EventQuery, Query()], cluster: TheCluster) -> list[EventView]:
    """The newest events that match, oldest first. Page back with `before`, and follow with `after`."""
    return await cluster.store.read(events.listing, query)
