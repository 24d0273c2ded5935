"""Reservations, and each change of a replica's phase.

pending → starting → serving → stopping → gone. `failed` is a way of stopping that leaves the row behind, with
its reservation freed, so that the operator can see what happened.
"""

import json
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, Select, bindparam, delete, insert, select, update

from llmgw.proto import fleet
from llmgw.proto.base import Message
from llmgw.proto.calls import replica_ref
from llmgw.proto.models import Profile
from llmgw.proto.replacing import Mark
from llmgw.proto.runner import RunnerStatus
from llmgw.store import bulk, events, models, operations, routes, wakeups
from llmgw.store.events import Incident
from llmgw.store.operations import SYSTEM
from llmgw.store.parsed import ParseCache, once_a_reading, unparsed
from llmgw.store.tables import replicas, shards
from llmgw.store.wakeups import Changed

ACTIVE = ("pending", "starting", "serving")
STRAY = 0
"""The version of a replica that a node has and the store had no record of."""


class Shard(Message):
    """One node's part of a replica, with its runner's last status."""

    node: str
    gpus: list[int]
    status: RunnerStatus | None


class Replica(Message):
    """A replica as it is stored: its reservation, its phase and its shards."""

    id: str
    model: str
    version: int
    profile: Profile
    phase: fleet.Phase
    reserved: bool
    detail: str
    retry_at: float | None
    answers: bool
    """False while a node of its is silent and its runner does not answer either."""
    leaving: str | None
    """What it waits for before it can leave a draining node."""
    stops_at: float | None
    blocked: bool | None = None
    """It holds a drain up until an operator acts."""
    mark: Mark | None = None
    """Set while a restart or a rebalancing wants it replaced."""
    created_at: float
    shards: list[Shard]

    @property
    def nodes(self) -> list[str]:
        return [shard.node for shard in self.shards]

    @property
    def loaded(self) -> bool:
        return all(shard.status and shard.status.state == "ready" for shard in self.shards)


_SHARD = [each for each in unparsed(shards) if each.name in Shard.model_fields]
_here = shards.alias()
# Built once: building a query costs several times what running it does.
_EVERY = (
    select(*unparsed(replicas), *_SHARD)
    .join_from(replicas, shards, replicas.c.id == shards.c.replica)
    .order_by(replicas.c.model, replicas.c.created_at, shards.c.rank)
)
_ONE = _EVERY.where(replicas.c.id == bindparam("id"))
_OF_MODEL = _EVERY.where(replicas.c.version != STRAY, replicas.c.model == bindparam("model"))
_FAILED_OF = _OF_MODEL.where(replicas.c.phase == "failed")
_ON_NODES = _EVERY.where(
    replicas.c.reserved, replicas.c.id.in_(select(_here.c.replica).where(_here.c.node.in_(bulk.SOME)))
)
_SOME = _EVERY.where(replicas.c.id.in_(bulk.SOME))
_CHANGE = update(replicas).where(replicas.c.id == bindparam("which"))


def _parse(*rows: Row[Any]) -> Replica:
    parts = [
        Shard(node=row.node, gpus=json.loads(row.gpus), status=json.loads(row.status or "null"))
        for row in rows
    ]
    parsed = {"profile": json.loads(rows[0].profile), "mark": json.loads(rows[0].mark or "null")}
    return Replica.model_validate(rows[0]._asdict() | parsed | {"shards": parts})


_parsed = ParseCache(_parse)


def _find(db: Connection, query: Select[Any], **values: object) -> list[Replica]:
    rows = defaultdict(list)
    for row in db.execute(query, values).all():
        rows[row[0]].append(row)
    if query is _EVERY:
        _parsed.keep_only(rows)
    return [_parsed.of(id, *own) for id, own in rows.items()]


@once_a_reading
def every(db: Connection) -> list[Replica]:
    return _find(db, _EVERY)


def get(db: Connection, id: str) -> Replica | None:
    return next(iter(_find(db, _ONE, id=id)), None)


def of_model(db: Connection, model: str) -> list[Replica]:
    return _find(db, _OF_MODEL, model=model)


def failed_of(db: Connection, model: str) -> list[Replica]:
    return _find(db, _FAILED_OF, model=model)


def by_model(db: Connection) -> defaultdict[str, list[Replica]]:
    """Without strays, whose model is only their node's word."""
    found = defaultdict(list)
    for replica in every(db):
        if replica.version != STRAY:
            found[replica.model].append(replica)
    return found


def on_node(db: Connection, node: str) -> list[Replica]:
    """Those that hold a reservation there."""
    return _find(db, _ON_NODES, some=[node])


def on_nodes(db: Connection, nodes: Collection[str]) -> dict[str, list[Replica]]:
    """For those of the nodes that have any, in their order."""
    found: dict[str, dict[str, Replica]] = defaultdict(dict)
    for part in bulk.parts(nodes):
        for replica in _find(db, _ON_NODES, some=part):
            for shard in replica.shards:
                found[shard.node][replica.id] = replica
    return {node: list(found[node].values()) for node in nodes if node in found}


def any_on(db: Connection, nodes: Collection[str]) -> bool:
    """Whether one holds a reservation on any of them."""
    joined = select(shards.c.node).join(replicas, replicas.c.id == shards.c.replica)
    return bool(
        bulk.rows(db, joined.where(replicas.c.reserved, shards.c.node.in_(bulk.SOME)).limit(1), nodes)
    )


def among(db: Connection, ids: Collection[str]) -> dict[str, Replica]:
    return {replica.id: replica for part in bulk.parts(ids) for replica in _find(db, _SOME, some=part)}


def reserved_ids(db: Connection) -> set[str]:
    return set(db.scalars(select(replicas.c.id).filter_by(reserved=True)))


def change(db: Connection, id: str, **values: Any) -> None:
    """Sets columns that the planner, the gateways and the drains depend on."""
    db.execute(_CHANGE, {"which": id, **values})
    routes.changed(db)
    wakeups.notify(db, Changed.REPLICA, id)


def set_answers(db: Connection, id: str, answers: bool) -> None:
    change(db, id, answers=answers)


def blocked(db: Connection) -> list[Replica]:
    """Those that hold a drain up until an operator acts."""
    return _find(db, _EVERY.where(replicas.c.blocked, replicas.c.phase == "serving"))


def new_id(model: str) -> str:
    """A node refuses an id that it has stopped before, so ids must not come round again."""
    stem = re.sub(r"[^a-z0-9]+", "-", model.lower())[-24:].strip("-") or "model"
    return f"{stem}-{secrets.token_hex(5)}"


def reserve(db: Connection, start: fleet.Start, id: str | None = None) -> str:
    id = id or new_id(start.model)
    reserve_all(db, {id: start})
    return id


def reserve_all(db: Connection, starts: Mapping[str, fleet.Start]) -> None:
    """By their ids."""
    if not starts:
        return
    pending = {"phase": "pending", "reserved": True, "answers": True, "detail": ""}
    rows, parts = [], []
    for id, start in starts.items():
        profile = start.profile.model_dump(mode="json", exclude_none=True)
        own = {"id": id, "model": start.model, "version": start.version, "profile": profile}
        rows.append({**own, **pending, "created_at": time.time()})
        parts += [
            {"replica": id, "rank": n, "node": s.node, "gpus": list(s.gpus)}
            for n, s in enumerate(start.shards)
        ]
    db.execute(insert(replicas), rows)
    db.execute(insert(shards), parts)
    operations.request_all(db, [replica_ref(id) for id in starts])
    wakeups.notify_all(db, Changed.RESERVATION, starts)


def begin(db: Connection, id: str) -> None:
    db.execute(update(replicas).filter_by(id=id, phase="pending").values(phase="starting"))


def route(db: Connection, id: str) -> None:
    replica = get(db, id)
    if replica is None or replica.phase not in ("pending", "starting"):
        return
    change(db, id, phase="serving")
    models.note_served(db, replica.model, replica.version)
    events.record(db, SYSTEM, f"replica {id} serves", nodes=replica.nodes, model=replica.model)


def stop(db: Connection, id: str, reason: str, author: str = SYSTEM, *, vanished: bool = False) -> None:
    replica = get(db, id)
    if replica and replica.phase in ACTIVE:
        change(db, id, phase="stopping", detail=reason)
        operations.request(db, replica_ref(id))
        what = f"stopping replica {id}: {reason}"
        incident = Incident("replica_vanished", id) if vanished else None
        events.record(db, author, what, nodes=replica.nodes, model=replica.model, incident=incident)


def release(db: Connection, id: str) -> None:
    """Frees the reservation. Only a node's confirmation or its removal may lead here, never its silence."""
    replica = get(db, id)
    if replica is None or not replica.reserved:
        return
    change(db, id, reserved=False)
    if replica.phase != "failed" or replica.retry_at is None:
        forget(db, [id])


def release_shard(db: Connection, id: str, node: str) -> None:
    """Frees one node that has confirmed its stop. The last goes with the reservation."""
    replica = get(db, id)
    if replica and replica.phase not in ACTIVE and len(replica.shards) > 1:
        db.execute(delete(shards).filter_by(replica=id, node=node))
        wakeups.notify(db, Changed.GPUS_FREED, node)
        wakeups.notify(db, Changed.REPLICA, id)


def lose_node(db: Connection, node: str) -> None:
    """A removed node confirms nothing any more. Shards on other nodes are still stopped in good order."""
    for replica in on_node(db, node):
        stop(db, replica.id, f"{node} was removed")
        if len(replica.shards) == 1:
            release(db, replica.id)
        else:
            release_shard(db, replica.id, node)


def forget(db: Connection, ids: Sequence[str]) -> None:
    if ids:
        db.execute(delete(shards).where(shards.c.replica.in_(ids)))
        db.execute(delete(replicas).where(replicas.c.id.in_(ids)))


def set_status(db: Connection, id: str, node: str, status: RunnerStatus | None) -> None:
    before, stored = get(db, id), status and status.model_dump(mode="json")
    statement = update(shards).filter_by(replica=id, node=node).values(status=stored)
    # That a new engine loads is no news to the workflow that started it.
    if not (
        status
        and status.state == "loading"
        and db.execute(statement.where(shards.c.status.is_(None))).rowcount
    ):
        db.execute(statement)
        wakeups.notify(db, Changed.ENGINE_STATE, id)
    if before and before.phase == "serving" and (after := get(db, id)) and after.loaded != before.loaded:
        wakeups.notify(db, Changed.READINESS, id)
    routes.changed(db)
