"""Writes a plan's stops, and what it says of the replicas that must leave, with a few statements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, bindparam, select, update

from llmgw.proto import fleet
from llmgw.proto.calls import replica_ref
from llmgw.store import bulk, events, operations, routes, wakeups
from llmgw.store.operations import SYSTEM
from llmgw.store.replicas import ACTIVE, among
from llmgw.store.tables import replicas, shards
from llmgw.store.wakeups import Changed

_PLACES_OF_ACTIVE = (
    select(replicas.c.id, replicas.c.model, shards.c.node)
    .join_from(replicas, shards, replicas.c.id == shards.c.replica)
    .where(replicas.c.id.in_(bulk.SOME), replicas.c.phase.in_(ACTIVE))
    .order_by(replicas.c.id)
)
_CHANGE = update(replicas).where(replicas.c.id == bindparam("which"))


def stop_all(db: Connection, reasons: Mapping[str, str]) -> None:
    """As `replicas.stop` does for one."""
    places = defaultdict(list)
    for id, model, node in bulk.rows(db, _PLACES_OF_ACTIVE, reasons):
        places[id, model].append(node)
    if not (active := [id for id, _ in places]):
        return
    db.execute(_CHANGE, [{"which": id, "phase": "stopping", "detail": reasons[id]} for id in active])
    routes.changed(db)
    wakeups.notify_all(db, Changed.REPLICA, active)
    operations.request_all(db, [replica_ref(id) for id in active])
    entries = [
        events.Entry(f"stopping replica {id}: {reasons[id]}", nodes, model)
        for (id, model), nodes in places.items()
    ]
    events.record_many(db, SYSTEM, entries)


def set_leaving(db: Connection, leaving: Sequence[fleet.Leaving], but: frozenset[str] = frozenset()) -> None:
    """No other replica is leaving. Those in `but` stay as they are."""
    wanted = {each.replica: (each.why, each.stops_at, each.blocked) for each in leaving}
    query = select(*replicas.c["id", "leaving", "stops_at", "blocked"]).where(replicas.c.leaving.is_not(None))
    stored = {id: (why, stops_at, bool(waits)) for id, why, stops_at, waits in db.execute(query)}
    changed = [id for id in (wanted.keys() | stored.keys()) - but if wanted.get(id) != stored.get(id)]
    if not changed:
        return
    rows, newly_blocked = [], []
    for id in changed:
        why, stops_at, waits = wanted.get(id, (None, None, False))
        rows.append({"which": id, "leaving": why, "stops_at": stops_at, "blocked": waits})
        if waits and not (id in stored and stored[id][2]):
            newly_blocked.append(id)
    entries = []
    for id, replica in among(db, newly_blocked).items():
        what = f"the {'move' if replica.mark else 'drain'} waits for replica {id}, which keeps serving: {wanted[id][0]}"
        entries.append(events.Entry(what, replica.nodes, replica.model))
    db.execute(_CHANGE, rows)
    wakeups.notify_all(db, Changed.LEAVING, changed)
    events.record_many(db, SYSTEM, entries)
