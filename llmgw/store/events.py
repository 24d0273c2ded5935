"""Who did what, and when. What llmgw does or notices by itself has the author `SYSTEM`."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from llmgw.host.clock import LEAST_JUMP
from llmgw.proto.events import SYSTEM, EventQuery, EventView
from llmgw.store import bulk
from llmgw.store.tables.events import event_nodes, events

LONGEST = 2000
KEPT_PER_AUTHOR = 100_000
"""Each has a quota of their own, so nobody can push another's records out, and neither can the system."""
KEPT_PER_NODE = 2000
"""Of the system's events, so that one flapping node does not push out the history of the others."""
FORGOTTEN_AT_ONCE = 5000
# Neither store takes half a character, and PostgreSQL takes no NUL. Failing here would undo the change itself.
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


class Incident(NamedTuple):
    """What an event says, for the code that decides by it. No code reads an event's sentence."""

    kind: Literal["replica_failed", "replica_vanished"]
    """A replica has vanished when its node no longer reports it."""
    replica: str


class Entry(NamedTuple):
    """One of many events that are recorded together."""

    what: str
    nodes: Collection[str] = ()
    model: str | None = None


_ADD = insert(events).returning(events.c.id)


def _storable(text: str) -> str:
    text = _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return text if len(text) <= LONGEST else text[: LONGEST - 1] + "…"


def record(
    db: Connection,
    author: str,
    what: str,
    *,
    node: str | None = None,
    nodes: Iterable[str] = (),
    model: str | None = None,
    incident: Incident | None = None,
) -> None:
    """Call it in the transaction of the change, and with no secret."""
    values = {"at": time.time(), "author": author, "what": _storable(what), "model": model}
    if incident:
        values |= {"incident": incident.kind, "replica": incident.replica}
    id = db.scalar(_ADD, values)
    if concerned := {each for each in (node, *nodes) if each}:
        db.execute(insert(event_nodes), [{"event": id, "node": each} for each in concerned])


def record_many(db: Connection, author: str, entries: Sequence[Entry]) -> None:
    if not entries:
        return
    now, newest = time.time(), db.scalar(select(func.max(events.c.id))) or 0
    rows = [{"at": now, "author": author, "what": _storable(e.what), "model": e.model} for e in entries]
    db.execute(insert(events), rows)
    if any(entry.nodes for entry in entries):
        # Writers take turns, so the ids after the newest are these, in their order.
        ids = db.scalars(select(events.c.id).where(events.c.id > newest).order_by(events.c.id)).all()
        given = zip(ids, entries, strict=True)
        links = [{"event": id, "node": node} for id, entry in given for node in set(entry.nodes)]
        db.execute(insert(event_nodes), links)


def find(db: Connection, query: EventQuery) -> list[EventView]:
    """Oldest first. Writers take turns, so no event can turn up later below an id that has been read."""
    rows, id = select(events), events.c.id
    if query.node is not None:
        # Ordered by the link's own key, the newest few of a node are found without sorting them all.
        id = event_nodes.c.event
        rows = rows.join(event_nodes, id == events.c.id).where(event_nodes.c.node == query.node)
    if query.model is not None:
        rows = rows.where(events.c.model == query.model)
    if query.author is not None:
        rows = rows.where(events.c.author == query.author)
    if query.kind is not None:
        rows = rows.where(events.c.author == SYSTEM if query.kind == "system" else events.c.author != SYSTEM)
    if query.since is not None:
        rows = rows.where(events.c.at >= query.since)
    if query.until is not None:
        rows = rows.where(events.c.at < query.until)
    if query.before is not None:
        rows = rows.where(id < query.before)
    rows = rows.order_by(id.desc()) if query.after is None else rows.where(id > query.after).order_by(id)
    found = sorted(db.execute(rows.limit(query.limit)).mappings(), key=lambda row: row["id"])
    links = select(event_nodes).where(event_nodes.c.event.in_([row["id"] for row in found]))
    nodes = defaultdict(list)
    for link in db.execute(links):
        nodes[link.event].append(link.node)
    return [
        EventView(
            **row, kind="system" if row["author"] == SYSTEM else "audit", nodes=sorted(nodes[row["id"]])
        )
        for row in found
    ]


def incidents(db: Connection, model: str, since: float) -> list[Incident]:
    # What was recorded while the clock was ahead would count as recent until that time comes.
    latest = time.time() + LEAST_JUMP
    wanted = (events.c.model == model, events.c.at.between(since, latest), events.c.incident.is_not(None))
    return [Incident(*row) for row in db.execute(select(events.c.incident, events.c.replica).where(*wanted))]


def expired(db: Connection, before: float) -> list[int]:
    """The ids of what is older than `before`, and of what is beyond its quota."""
    # SQLite would give the newest id out again, and a follower would miss that event.
    newest = db.scalar(select(func.max(events.c.id))) or 0
    found = set(db.scalars(select(events.c.id).where(events.c.at < before, events.c.id < newest)))
    busy_nodes = select(event_nodes.c.node).group_by(event_nodes.c.node).having(func.count() > KEPT_PER_NODE)
    for node in db.scalars(busy_nodes).all():
        own = select(event_nodes.c.event).join(events, events.c.id == event_nodes.c.event)
        own = own.where(event_nodes.c.node == node, events.c.author == SYSTEM)
        found.update(db.scalars(own.order_by(event_nodes.c.event.desc()).offset(KEPT_PER_NODE)))
    busy_authors = select(events.c.author).group_by(events.c.author).having(func.count() > KEPT_PER_AUTHOR)
    for author in db.scalars(busy_authors).all():
        ids = db.scalars(select(events.c.id).filter_by(author=author).order_by(events.c.id.desc()))
        found.update([id for id in ids if id not in found][KEPT_PER_AUTHOR:])
    return sorted(found)


def forget(db: Connection, ids: list[int]) -> None:
    for some in bulk.parts(ids, FORGOTTEN_AT_ONCE):
        db.execute(delete(event_nodes).where(event_nodes.c.event.in_(some)))
        db.execute(delete(events).where(events.c.id.in_(some)))
