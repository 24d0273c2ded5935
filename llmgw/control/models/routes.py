"""Builds the gateways' table."""

from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.control.models.model_status import model_state, sleeps
from llmgw.engines.registry import DIALECTS
from llmgw.engines.slots import engine_slots
from llmgw.proto.models import ModelSpec
from llmgw.proto.routes import EndpointBackend, ReplicaBackend, Route, RouteTable
from llmgw.store import keys, models, nodes, replicas, servers
from llmgw.store.parsed import ParseCache


def backend_of(replica: replicas.Replica, address: str) -> ReplicaBackend | None:
    """Where the replica's first shard, which takes its requests, listens."""
    first = replica.shards[0]
    if first.status is None:
        return None
    return ReplicaBackend(id=replica.id, node=first.node, host=address, port=first.status.port)


def find_backend(db: Connection, replica: replicas.Replica) -> ReplicaBackend | None:
    node = nodes.get(db, replica.nodes[0])
    return backend_of(replica, node.machine.address) if node and replica.reserved else None


def _routed(
    slots: int | None, adapters: tuple[str, ...], version: str, replica: replicas.Replica, address: str
) -> ReplicaBackend | None:
    details = {
        "engine": replica.profile.engine,
        "slots": engine_slots(replica.profile) if slots is None else slots,
        "adapters": adapters,
        "version": version,
    }
    backend = backend_of(replica, address)
    return backend and backend.model_copy(update=details)


def _endpoints(spec: ModelSpec) -> list[EndpointBackend]:
    # An endpoint knows nothing of aliases.
    model = spec.upstream_model or (spec.name if spec.aliases else None)
    return [
        EndpointBackend(id=f"endpoint-{n}", url=url, api_key=spec.api_key, model=model, slots=spec.slots or 0)
        for n, url in enumerate(spec.endpoints, 1)
    ]


_backends = ParseCache(_routed)


def _replicas(
    db: Connection, model: models.Model, routed: list[replicas.Replica], addresses: Mapping[str, str]
) -> list[ReplicaBackend]:
    # During an update, replicas of an earlier version may have other adapters.
    specs = {model.version: model.spec}
    for number in {replica.version for replica in routed} - {model.version}:
        specs[number] = models.version(db, model.name, number).spec
    backends = []
    for replica in routed:
        adapters, address = tuple(sorted(specs[replica.version].adapters)), addresses[replica.nodes[0]]
        # A model that is deleted and applied again counts its versions from 1.
        version = f"{replica.version}@{model.created_at}"
        if backend := _backends.of(replica.id, model.spec.slots, adapters, version, replica, address):
            backends.append(backend)
    return backends


def table(db: Connection, *, with_keys: bool = True) -> RouteTable:
    addresses = nodes.addresses(db)
    by_model = replicas.by_model(db)
    _backends.keep_only({replica.id for own in by_model.values() for replica in own})
    routes = []
    for model in models.every(db):
        if model.deleted:
            continue
        spec, own = model.spec, by_model[model.name]
        # A replica that is restarting stays in the table: it may be back while no server is up to say so.
        routed = [replica for replica in own if replica.phase == "serving"]
        state = model_state(model, own).state
        routes.append(
            Route(
                model=model.name,
                created=int(model.created_at),
                aliases=spec.aliases,
                adapters=sorted(spec.adapters),
                # Nobody should wait for a replica that is not coming.
                wakes=sleeps(model) and state not in ("failed", "unplaced"),
                replicas=[] if spec.endpoints else _replicas(db, model, routed, addresses),
                doubted=[replica.id for replica in routed if not replica.answers],
                endpoints=_endpoints(spec),
                # Only the state: the details name nodes and paths, which are not for clients.
                why_empty="" if routed or spec.endpoints else f"its state is {state}",
            )
        )
    entries = keys.valid(db) if with_keys else []
    return RouteTable(servers=servers.addresses(db), routes=routes, keys=entries, dialects=DIALECTS)
