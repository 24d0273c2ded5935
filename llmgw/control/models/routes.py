"""Builds the gateways' table."""

from collections.abc import Mapping

from sqlalchemy import Connection

from llmgw.control.bad_gpus import BadGpus
from llmgw.control.models.model_status import model_state, sleeps
from llmgw.engines.registry import DIALECTS, ENGINES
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
    slots: int | None, version: models.Version, name: str, replica: replicas.Replica, address: str
) -> ReplicaBackend | None:
    profile, weights = replica.profile, version.weights
    parsers = ENGINES[profile.engine].parsers.choose(version.spec, weights, profile) if weights else None
    details = {
        "engine": profile.engine,
        "slots": engine_slots(profile) if slots is None else slots,
        "adapters": tuple(sorted(version.spec.adapters)),
        "version": name,
        "context": profile.context or version.spec.context,
        "no_tools": (parsers and parsers.no_tools) or "",
        "no_seed": ENGINES[profile.engine].no_seed(version.spec, profile),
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
    model: models.Model,
    routed: list[replicas.Replica],
    versions: Mapping[tuple[str, int], models.Version],
    addresses: Mapping[str, str],
) -> list[ReplicaBackend]:
    backends = []
    for replica in routed:
        # During an update, replicas of an earlier version may have other adapters.
        version, address = versions[model.name, replica.version], addresses[replica.nodes[0]]
        # A model that is deleted and applied again counts its versions from 1.
        name = f"{replica.version}@{model.created_at}"
        if backend := _backends.of(replica.id, model.spec.slots, version, name, replica, address):
            backends.append(backend)
    return backends


def _off_sick_gpus(serving: list[replicas.Replica], bad: BadGpus) -> list[replicas.Replica]:
    """A replica on a GPU with a fault gets requests only while no other can take them."""
    healthy = [replica for replica in serving if not bad.has_fault_under(replica)]
    return healthy if any(replica.loaded and replica.answers for replica in healthy) else serving


def table(db: Connection, *, with_keys: bool = True) -> RouteTable:
    machines = nodes.machines(db)
    addresses, bad = {id: machine.address for id, machine in machines.items()}, BadGpus(machines)
    by_model = replicas.by_model(db)
    _backends.keep_only({replica.id for own in by_model.values() for replica in own})
    routes, versions = [], models.all_versions(db)
    for model in models.every(db):
        if model.deleted:
            continue
        spec, own = model.spec, by_model[model.name]
        # A replica that is restarting stays in the table: it may be back while no server is up to say so.
        routed = _off_sick_gpus([replica for replica in own if replica.phase == "serving"], bad)
        state = model_state(model, own).state
        backends = [] if spec.endpoints else _replicas(model, routed, versions, addresses)
        weights = versions[model.name, model.version].weights
        routes.append(
            Route(
                model=model.name,
                created=int(model.created_at),
                aliases=spec.aliases,
                adapters=sorted(spec.adapters),
                # Nobody should wait for a replica that is not coming.
                wakes=sleeps(model) and state not in ("failed", "unplaced"),
                replicas=backends,
                doubted=[replica.id for replica in routed if not replica.answers],
                endpoints=_endpoints(spec),
                apis=spec.apis,
                task=weights.task if weights else None,
                context=min((each.context for each in backends if each.context), default=spec.context),
                token_ids=spec.token_ids,
                # Only the state: the details name nodes and paths, which are not for clients.
                why_empty="" if routed or spec.endpoints else f"its state is {state}",
            )
        )
    entries = keys.valid(db) if with_keys else []
    return RouteTable(servers=servers.addresses(db), routes=routes, keys=entries, dialects=DIALECTS)
