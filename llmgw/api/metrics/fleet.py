"""Nodes, GPUs, replicas, power and holds."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from sqlalchemy import Connection

from llmgw.api.metrics.families import gauge, tally
from llmgw.config.server import ServerConfig
from llmgw.control.jobs import jobs_in_the_way
from llmgw.control.maintenance import facility
from llmgw.control.models.model_status import endpoints_down, replica_state
from llmgw.control.nodes.membership import state_of
from llmgw.control.planning import fleet
from llmgw.placement import power
from llmgw.proto import slurm
from llmgw.proto.fleet import Fleet
from llmgw.proto.maintenance import HOLD, OPERATOR
from llmgw.proto.views import NodeState, ReplicaState
from llmgw.store import claims, endpoints, holds, models, nodes, replicas
from llmgw.store.claims import HEALTH

GPU_STATES = ("free", "used", "slurm", "out_of_service", "unusable")
OWNERS = (OPERATOR, HOLD.rstrip(":"), slurm.OWNER, HEALTH)


def measure(db: Connection, config: ServerConfig) -> Iterator[Metric]:
    stored, held, seen = nodes.every(db), claims.by_node(db), fleet.snapshot(db, config)
    busy = {shard.node for replica in seen.replicas for shard in replica.shards}
    draining = {id for id, own in held.items() if any(claim.effect == "drain" for claim in own)}
    busy |= {id for id in draining - busy if jobs_in_the_way(db, id)}
    states = [(state_of(node, held[node.id], busy=node.id in busy),) for node in stored]
    yield gauge("nodes", "Nodes.", "state", tally(states, get_args(NodeState)))
    owners = {(node.id, claim.owner.partition(":")[0]) for node in stored for claim in held[node.id]}
    yield gauge(
        "claimed_nodes",
        "Nodes that each owner keeps out of service.",
        "owner",
        tally(((owner,) for _, owner in owners), OWNERS),
    )
    gpus = list(_gpus(stored, seen))
    yield gauge("gpus", "GPUs.", "class state", tally(gpus, sorted({each[0] for each in gpus}), GPU_STATES))
    yield from _replicas(db)
    yield _endpoints(db)
    yield from _domains(db, seen)


def _gpus(stored: list[nodes.Node], seen: Fleet) -> Iterator[tuple[str, str]]:
    used = {(shard.node, gpu) for replica in seen.replicas for shard in replica.shards for gpu in shard.gpus}
    planned = {node.id: node for node in seen.nodes}
    for each in stored:
        node = planned[each.id]
        usable = {gpu.index for gpu in node.gpus}
        for gpu in each.machine.gpus:
            if gpu.index not in usable:
                state = "unusable"
            elif node.silent:
                state = "out_of_service"
            elif (node.id, gpu.index) in used:
                state = "used"
            elif node.lent:
                state = "slurm"
            else:
                state = "out_of_service" if node.claims or not node.serve else "free"
            yield gpu.gpu_class or "unknown", state


def _replicas(db: Connection) -> Iterator[Metric]:
    run = {model.name: model for model in models.every(db) if not model.deleted and not model.spec.endpoints}
    found = ((name, replica_state(each)) for name, own in replicas.by_model(db).items() for each in own)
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


def _endpoints(db: Connection) -> Metric:
    reported = endpoints.down(db)
    routed = [model for model in models.every(db) if model.spec.endpoints and not model.deleted]
    found = (
        (model.name, "down" if url in endpoints_down(model, reported) else "up")
        for model in routed
        for url in model.spec.endpoints
    )
    counts = tally(found, [model.name for model in routed], ("up", "down"))
    return gauge("endpoints", "Endpoints, as the gateways find them.", "model state", counts)


def _domains(db: Connection, seen: Fleet) -> Iterator[Metric]:
    draws = power.draws(seen)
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
    held = {hold.domain: facility.standing(db, hold)[0].state for hold in holds.every(db)}
    states = tally(((state,) for state in held.values()), ("held", "draining", "relabelled", "empty"))
    yield gauge("holds", "Held domains.", "state", states)
    yield gauge("domain_held", "1 while it is held.", "domain", {d.domain: d.domain in held for d in draws})
