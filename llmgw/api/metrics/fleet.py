"""Nodes, GPUs, replicas, power and holds."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from sqlalchemy import Connection

from llmgw.api.metrics.families import gauge, tally
from llmgw.control.attention.snapshot import Snapshot
from llmgw.control.models.model_status import replica_state
from llmgw.proto import slurm, turns
from llmgw.proto.gpu_faults import NEEDS
from llmgw.proto.maintenance import HOLD, OPERATOR, DomainView, HoldState
from llmgw.proto.views import NodeState, ReplicaState
from llmgw.store import models, nodes, replicas
from llmgw.store.claims import HEALTH

GPU_STATES = ("free", "used", "slurm", "out_of_service", "unusable")
OWNERS = (OPERATOR, HOLD.rstrip(":"), slurm.OWNER, HEALTH, *turns.OWNERS)


def measure(db: Connection, seen: Snapshot) -> Iterator[Metric]:
    yield gauge(
        "nodes", "Nodes.", "state", tally(((node.state,) for node in seen.nodes), get_args(NodeState))
    )
    owners = {(node.id, claim.owner.partition(":")[0]) for node in seen.nodes for claim in node.claims}
    yield gauge(
        "claimed_nodes",
        "Nodes that each owner keeps out of service.",
        "owner",
        tally(((owner,) for _, owner in owners), OWNERS),
    )
    gpus = list(_gpus(db, seen))
    yield gauge("gpus", "GPUs.", "class state", tally(gpus, sorted({each[0] for each in gpus}), GPU_STATES))
    faults = ((gpu.fault.remedy,) for node in seen.nodes for gpu in node.gpus if gpu.fault)
    yield gauge("gpu_faults", "GPUs with a fault, by what ends it.", "remedy", tally(faults, tuple(NEEDS)))
    yield from _replicas(db, seen)
    yield _endpoints(seen)
    yield from _domains(seen.domains)


def _gpus(db: Connection, seen: Snapshot) -> Iterator[tuple[str, str]]:
    shards = (shard for replica in replicas.every(db) if replica.reserved for shard in replica.shards)
    used = {(shard.node, gpu) for shard in shards for gpu in shard.gpus}
    for node in nodes.every(db):
        owners = [claim.owner for claim in seen.claims.get(node.id, ())]
        for gpu in node.machine.gpus:
            if gpu.unusable:
                state = "unusable"
            elif node.presence != "here":
                state = "out_of_service"
            elif (node.id, gpu.index) in used:
                state = "used"
            elif slurm.OWNER in owners:
                state = "slurm"
            else:
                state = "out_of_service" if owners or not node.machine.serve else "free"
            yield gpu.gpu_class or "unknown", state


def _replicas(db: Connection, seen: Snapshot) -> Iterator[Metric]:
    run = {model.name: model for model in models.every(db) if not model.deleted and not model.spec.endpoints}
    found = ((name, replica_state(each)) for name, own in seen.replicas.items() for each in own)
    yield gauge("replicas", "Replicas.", "model state", tally(found, run, get_args(ReplicaState)))
    yield gauge(
        "replicas_wanted", "Replicas asked for.", "model", {n: each.wanted for n, each in run.items()}
    )
    yield gauge(
        "replicas_unplaced",
        "Replicas that the planner found no room for.",
        "model",
        {name: each.placement.unplaced if each.placement else None for name, each in run.items()},
    )


def _endpoints(seen: Snapshot) -> Metric:
    routed = [model for model in seen.models if model.endpoints and model.state != "deleting"]
    found = (
        (model.name, "down" if url in model.endpoints_down else "up")
        for model in routed
        for url in model.endpoints
    )
    counts = tally(found, [model.name for model in routed], ("up", "down"))
    return gauge("endpoints", "Endpoints, as the gateways find them.", "model state", counts)


def _domains(draws: list[DomainView]) -> Iterator[Metric]:
    for name, meaning, values in (
        ("watts", "What counts against the cap.", {each.domain: each.draw for each in draws}),
        ("measured_watts", "What the nodes that measure report.", {d.domain: d.measured for d in draws}),
        ("cap_watts", "The budget.", {each.domain: each.cap for each in draws}),
        ("usable_watts", "The budget less the margin.", {each.domain: each.usable for each in draws}),
        (
            "unknown_nodes",
            "Nodes whose draw is known only in part.",
            {d.domain: len(d.unknown) for d in draws},
        ),
    ):
        yield gauge(f"domain_power_{name}", meaning, "domain", values)
    held = {each.domain: each.hold.state for each in draws if each.hold}
    states = tally(((state,) for state in held.values()), get_args(HoldState))
    yield gauge("holds", "Held domains.", "state", states)
    yield gauge("domain_held", "1 while it is held.", "domain", {d.domain: d.domain in held for d in draws})
