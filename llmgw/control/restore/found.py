"""Replicas that nodes have and a restored store does not. They stay routed, and are replaced without a gap."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.control.models import routes
from llmgw.proto import fleet
from llmgw.proto.models import Profile
from llmgw.proto.reports import ShardReport
from llmgw.proto.routes import ReplicaBackend, Route, RouteTable
from llmgw.store import keys, models, replicas, restores
from llmgw.store.restores import HeldReport


class _Part(NamedTuple):
    """One node's shard of a replica that the restored store does not have."""

    node: str
    shard: ShardReport


def _ready(shard: ShardReport) -> bool:
    return shard.status is not None and shard.status.state == "ready"


def _unknown(db: Connection, held: Sequence[HeldReport]) -> dict[str, list[_Part]]:
    """Each has its parts by rank."""
    found = defaultdict(list)
    for each in held:
        for id, shard in (each.report.shards or {}).items() if each.report else ():
            found[id].append(_Part(each.node, shard))
    known = {replica.id for replica in replicas.every(db)}
    return {id: sorted(parts, key=lambda p: p.shard.rank) for id, parts in found.items() if id not in known}


def _places(parts: list[_Part]) -> tuple[fleet.Shard, ...]:
    return tuple(fleet.Shard(part.node, tuple(part.shard.gpus)) for part in parts)


def adoptable(db: Connection, held: Sequence[HeldReport]) -> dict[str, list[_Part]]:
    """Those that are whole, answer, and belong to a model that the store runs."""
    wanted = {model.name for model in models.every(db) if not model.deleted and not model.spec.endpoints}

    def whole(parts: list[_Part]) -> bool:
        first = parts[0].shard
        in_rank = [part.shard.rank for part in parts] == list(range(first.ranks))
        return in_rank and all(_ready(part.shard) for part in parts) and first.model in wanted

    return {id: parts for id, parts in _unknown(db, held).items() if parts[0].shard.engine and whole(parts)}


def adopt(db: Connection, held: Sequence[HeldReport]) -> None:
    """Nobody knows which weights they run, so they get a version of their own, and an update replaces them."""
    versions: dict[str, int] = {}
    for id, parts in adoptable(db, held).items():
        first = parts[0].shard
        if first.model not in versions:
            current = models.version(db, first.model, models.require(db, first.model).version)
            # Nor which adapters, and a request for one must not get another.
            spec = current.spec.model_copy(update={"adapters": {}})
            versions[first.model] = models.add_version(db, spec, current.weights)
        needs = first.model_dump(include={"engine", "gpu_memory", "memory", "power"})
        profile = Profile.model_construct(**needs, nodes=len(parts), gpus=len(first.gpus))
        replicas.reserve(db, fleet.Start(first.model, versions[first.model], profile, _places(parts)), id)


def stop_the_rest(db: Connection, held: Sequence[HeldReport]) -> None:
    """Those on several nodes. Taken in node by node, all but the first part would be left with no owner."""
    for id, parts in _unknown(db, held).items():
        if len(parts) > 1:
            start = fleet.Start(parts[0].shard.model, replicas.STRAY, Profile(), _places(parts))
            replicas.stop(db, replicas.reserve(db, start, id), "the cluster has no record of it")


def route_ready(db: Connection, node: str) -> None:
    """The usual way there begins with a download, which gateways would spend without the route."""
    for replica in replicas.on_node(db, node):
        if replica.loaded and replica.phase in ("pending", "starting"):
            replicas.route(db, replica.id)


def keys_made_since(db: Connection) -> float:
    """Gateways get no older key. Until a restore is confirmed, a key of its backup may be a revoked one."""
    restore = restores.get(db)
    if restore is None or not restore.unconfirmed or restores.nothing_revoked_since(db):
        return 0
    return restore.began


def table(db: Connection, *, with_keys: bool = True) -> RouteTable:
    """The gateways' table. For a node whose reports are held, it has what the node says that it runs."""
    since = keys_made_since(db)
    entries = keys.valid(db, since) if with_keys else []
    stored = routes.table(db, with_keys=False).model_copy(
        update={"keys": entries, "keys_withheld": since > 0}
    )
    if (restore := restores.get(db)) is None:
        return stored
    heard = {each.node: each.report for each in restores.held_reports(db) if each.report}
    running, known = defaultdict(list), {each.id: each for route in stored.routes for each in route.replicas}
    for node, report in heard.items():
        for id, shard in (report.shards or {}).items():
            if report.machine and shard.status and shard.rank == 0 and (id in known or _ready(shard)):
                backend = ReplicaBackend(
                    id=id,
                    node=node,
                    host=report.machine.address,
                    port=shard.status.port,
                    engine=shard.engine or "",
                    slots=known[id].slots if id in known else 0,
                    adapters=known[id].adapters if id in known else (),
                    # Nothing says which version a newer one runs, so it continues no other's stream.
                    version=known[id].version if id in known else id,
                )
                running[shard.model].append(backend)
    names = {name for route in stored.routes for name in (route.model, *route.aliases, *route.adapters)}
    newer = [Route(model=name, created=int(restore.restored_at)) for name in sorted(running.keys() - names)]
    merged = [
        route.model_copy(
            update={"replicas": [b for b in route.replicas if b.node not in heard] + running[route.model]}
        )
        for route in (*stored.routes, *newer)
    ]
    return stored.model_copy(update={"routes": merged, "provisional": restore.paused})
