"""Each node's last report."""

import json
import time
from collections.abc import Collection, Mapping
from typing import Any, Literal

from sqlalchemy import Connection, Row, bindparam, case, delete, func, select, update

from llmgw.proto.base import Message
from llmgw.proto.reports import InstalledEngine, Load, Machine
from llmgw.store import bulk, hearing, wakeups
from llmgw.store.database import upsert
from llmgw.store.parsed import ParseCache, once_a_reading, unparsed
from llmgw.store.tables import nodes
from llmgw.store.tables.hearing import listeners, punctual_nodes
from llmgw.store.wakeups import Changed
from llmgw.util.errors import NotFound, did_you_mean

Presence = Literal["here", "unreachable", "lost"]


class Node(Message):
    """A node as it last reported itself, and whether it is still heard."""

    id: str
    machine: Machine
    load: Load
    engines: dict[str, InstalledEngine]
    presence: Presence
    key: str
    """The fingerprint of the key that it last reported with."""
    seen_at: float


_VOUCHED = nodes.outerjoin(punctual_nodes, punctual_nodes.c.node == nodes.c.id).outerjoin(
    listeners, listeners.c.id == punctual_nodes.c.listener
)
# While a node reports on time, its own row is not written.
_SEEN_AT = case((listeners.c.heard_at > nodes.c.seen_at, listeners.c.heard_at), else_=nodes.c.seen_at)
_COLUMNS = [_SEEN_AT.label("seen_at") if each.name == "seen_at" else each for each in unparsed(nodes)]
_EVERY = select(*_COLUMNS).select_from(_VOUCHED).order_by(nodes.c.id)
_ONE = _EVERY.where(nodes.c.id == bindparam("id"))
_SOME = _EVERY.where(nodes.c.id.in_(bulk.SOME))
_KNOWN = select(nodes.c.id).where(nodes.c.id.in_(bulk.SOME))
_MACHINES = select(nodes.c.id, _EVERY.selected_columns.machine).order_by(nodes.c.id)
_LAST_SEEN = select(nodes.c.id, nodes.c.presence, _SEEN_AT).select_from(_VOUCHED)
_SIGNS = select(nodes.c.id, func.coalesce(listeners.c.written_at, nodes.c.seen_at)).select_from(_VOUCHED)
_SILENT = select(nodes.c.id, nodes.c.presence).where(nodes.c.presence.in_(("unreachable", "lost")))
_machines = ParseCache(Machine.model_validate_json)
_loads = ParseCache(Load.model_validate_json)
_engines = ParseCache(lambda text: {name: InstalledEngine(**each) for name, each in json.loads(text).items()})


def _node(row: Row[Any]) -> Node:
    id = row.id
    return Node(
        id=id,
        machine=_machines.of(id, row.machine),
        load=_loads.of(id, row.load),
        engines=_engines.of(id, row.engines),
        presence=row.presence,
        key=row.key,
        seen_at=row.seen_at,
    )


@once_a_reading
def every(db: Connection) -> list[Node]:
    found = {row.id: _node(row) for row in db.execute(_EVERY).all()}
    for parsed in (_machines, _loads, _engines):
        parsed.keep_only(found)
    return list(found.values())


def count(db: Connection) -> int:
    return int(db.scalar(select(func.count()).select_from(nodes)) or 0)


def machines(db: Connection) -> dict[str, Machine]:
    rows = db.execute(_MACHINES).all()
    return {id: _machines.of(id, machine) for id, machine in rows}


def get(db: Connection, id: str) -> Node | None:
    row = db.execute(_ONE, {"id": id}).first()
    return _node(row) if row else None


def among(db: Connection, ids: Collection[str]) -> dict[str, Node]:
    return {row.id: _node(row) for row in bulk.rows(db, _SOME, ids)}


def known(db: Connection, ids: Collection[str]) -> set[str]:
    return {id for (id,) in bulk.rows(db, _KNOWN, ids)}


def require_all(db: Connection, ids: Collection[str]) -> None:
    found = known(db, ids)
    for id in ids:
        if id not in found:
            require(db, id)


def require(db: Connection, id: str) -> Node:
    if node := get(db, id):
        return node
    near = did_you_mean(id, db.scalars(select(nodes.c.id)))
    raise NotFound(f"there is no node {id!r}{near}; `llmgw ctl nodes` lists them")


def save(db: Connection, node: Node, earlier: Node | None = None) -> None:
    """With `earlier`, a report that repeats the machine and its engines wakes nobody."""
    upsert(db, nodes, {"id": node.id}, **node.model_dump(mode="json", exclude={"id"}))
    if earlier is None or (earlier.machine, earlier.engines) != (node.machine, node.engines):
        wakeups.notify(db, Changed.MACHINE, node.id)


def forget(db: Connection, id: str) -> None:
    db.execute(delete(nodes).filter_by(id=id))
    hearing.forget_node(db, id)
    wakeups.notify(db, Changed.MACHINE, id)


def set_presence(db: Connection, id: str, presence: Presence) -> None:
    db.execute(update(nodes).filter_by(id=id).values(presence=presence))
    wakeups.notify(db, Changed.PRESENCE, id)


def last_seen(db: Connection) -> list[tuple[str, Presence, float]]:
    return [(id, presence, at) for id, presence, at in db.execute(_LAST_SEEN).all()]


def signs_of_life(db: Connection, only: Collection[str] = ()) -> dict[str, float]:
    """For each node, a time that keeps changing for as long as it reports."""
    query = _SIGNS.where(nodes.c.id.in_(list(only))) if only else _SIGNS
    return dict(db.execute(query).all())


def absences(db: Connection) -> dict[str, Presence]:
    return dict(db.execute(_SILENT).all())


def silent(db: Connection) -> set[str]:
    return set(db.scalars(_SILENT))


def heard(db: Connection, times: Mapping[str, float], loads: Mapping[str, Load]) -> None:
    """Writes many nodes' routine reports at once."""
    one = update(nodes).where(nodes.c.id == bindparam("node"))
    if times:
        # A time in the future is from a clock that has since gone back. Kept, it would read as silence.
        outdated = (nodes.c.seen_at < bindparam("at")) | (nodes.c.seen_at > time.time())
        later = one.where(outdated).values(seen_at=bindparam("at"))
        db.execute(later, [{"node": node, "at": at} for node, at in times.items()])
    if loads:
        db.execute(
            one, [{"node": node, "load": load.model_dump(mode="json")} for node, load in loads.items()]
        )
