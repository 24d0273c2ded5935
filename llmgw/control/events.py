"""`ctl events`, and the record of what is done in Temporal's web UI."""

import re

from sqlalchemy import Connection

from llmgw.proto.events import EventQuery, EventView
from llmgw.store import events
from llmgw.util.readable import format_duration
from llmgw.util.times import check_period

_ON_A_WORKFLOW = re.compile(r"/workflows/(.+)/(signal|update|query|cancel|terminate|reset)(?:/([^/]+))?$")


def listing(db: Connection, query: EventQuery) -> list[EventView]:
    check_period(query.since, query.until)
    return events.find(db, query)


def through_temporal_ui(db: Connection, author: str, method: str, path: str) -> None:
    """Temporal does not know who is signed in, so the command that a signal runs cannot say whose it is.

    The body is left out: it is free text, and the command's own record says what came of it.
    """
    match = _ON_A_WORKFLOW.search(path)
    if match is None:
        events.record(db, author, f"sent {method} {path} through Temporal's web UI")
    # The UI posts its queries, which change nothing.
    elif match[2] != "query":
        action = " ".join(filter(None, match.group(2, 3)))
        events.record(db, author, f"sent {action} to {match[1]} through Temporal's web UI")


def because(reason: str) -> str:
    """An operator's reason, as the end of a record."""
    return f": {reason}" if reason else ""


def terms(**given: float | bool | None) -> str:
    """The flags that a command was given, as a clause for its record: ` (force, deadline 10m)`."""
    words = [
        name if value is True else f"{name} {format_duration(value)}"
        for name, value in given.items()
        if value is not None and value is not False
    ]
    return f" ({', '.join(words)})" if words else ""
