"""Reads the store into the planner's terms."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control import installs
from llmgw.control.bad_gpus import BadGpu, BadGpus
from llmgw.engines.node_kinds import Hardware, hardware_of
from llmgw.engines.profiles import profiles_of
from llmgw.proto import fleet, slurm
from llmgw.proto.reports import Gpu, Machine
from llmgw.proto.views import EngineView, NodeView
from llmgw.store import claims, holds, labels, models, nodes, offers, power_budgets, replicas, scratch
from llmgw.store.decisions import Change
from llmgw.store.parsed import ParseCache

T = TypeVar("T")


def _planned(gpus: Iterable[Gpu], foreign: Mapping[int, int]) -> tuple[fleet.Gpu, ...]:
    return tuple(
        fleet.Gpu(
            gpu.index,
            gpu.gpu_class,
            gpu.memory,
            foreign.get(gpu.index, 0),
            gpu.power_limit,
            gpu.unified_memory,
            gpu.compute_capability,
        )
        for gpu in gpus
    )


def _usable_and_sick(
    machine: Machine, foreign: Mapping[int, int]
) -> tuple[tuple[fleet.Gpu, ...], tuple[fleet.Gpu, ...]]:
    usable = (gpu for gpu in machine.gpus if not gpu.unusable)
    # A card that has been replaced counts as its successor.
    sick = (gpu for gpu in machine.gpus if gpu.fault and gpu.fault.remedy != "accept")
    return _planned(usable, foreign), _planned(sick, foreign)


_gpus = ParseCache(_usable_and_sick)


def _node(
    node: nodes.Node, overrides: labels.Overrides, engines: Mapping[str, EngineView], held: list[claims.Claim]
) -> fleet.Node:
    machine, foreign = node.machine, {gpu.index: gpu.foreign_memory or 0 for gpu in node.load.gpus}
    draws = [gpu.power_draw for gpu in node.load.gpus if gpu.power_draw is not None]
    usable, sick = _gpus.of(node.id, machine, foreign)
    return fleet.Node(
        id=node.id,
        labels=labels.merged(machine.labels, overrides),
        gpus=usable,
        sick_gpus=sick,
        memory=max(0, machine.memory - node.load.foreign_memory),
        total_memory=machine.memory,
        engines=frozenset(
            name for name, each in engines.items() if each.version or each.state == "installing"
        ),
        engine_classes={
            name: frozenset(each.gpu_classes)
            for name, each in engines.items()
            if each.gpu_classes is not None and machine.gpus
        },
        fabrics=frozenset(machine.fabrics),
        base_power=machine.base_power,
        # With no management controller, what the GPUs draw is the least that the machine does.
        measured_power=node.load.power or (sum(draws) if draws else None),
        claims=tuple(
            fleet.Claim(claim.owner, claim.effect, claim.grace_ends, claim.deadline, claim.keeps)
            for claim in held
        ),
        serve=machine.serve,
        lent=any(claim.owner == slurm.OWNER for claim in held),
        silent=node.presence != "here",
    )


def _models(db: Connection, stored: list[replicas.Replica], hardware: Hardware) -> list[fleet.Model]:
    failures = defaultdict(list)
    for replica in stored:
        if replica.retry_at is not None:
            failures[replica.model, replica.version].append(
                fleet.Failure(tuple(replica.nodes), replica.retry_at)
            )
    found, versions = [], models.current_versions(db)
    holders = offers.Holders(db)
    for model in models.every(db):
        current, fallback = versions[model.name], None
        if model.deleted or current.weights is None:
            continue
        if model.previous and not current.served:
            good = models.version(db, model.name, model.previous)
            assert good.weights is not None, "only a version with weights can have served"
            profiles = profiles_of(good.spec, good.weights, hardware)
            fallback = fleet.Fallback(
                good.version, profiles, tuple(failures[model.name, good.version]), holders.of(good.weights)
            )
        found.append(
            fleet.Model(
                name=model.name,
                replicas=model.wanted,
                profiles=profiles_of(model.spec, current.weights, hardware),
                version=model.version,
                priority=model.spec.priority,
                failures=tuple(failures[model.name, model.version]),
                keep_serving=model.spec.keep_serving,
                fallback=fallback,
                may_interrupt=model.may_interrupt,
                made_room=model.made_room,
                have_weights=holders.of(current.weights),
            )
        )
    return found


def _must_leave(replica: replicas.Replica, bad: BadGpu | None) -> fleet.MustLeave | None:
    if bad:
        return bad.must_leave
    return fleet.MustLeave(replica.mark.reason, replica.mark.keeps) if replica.mark else None


def _replica(replica: replicas.Replica, bad: BadGpu | None) -> fleet.Replica:
    return fleet.Replica(
        id=replica.id,
        model=replica.model,
        version=replica.version,
        profile=replica.profile,
        shards=tuple(fleet.Shard(shard.node, tuple(shard.gpus)) for shard in replica.shards),
        phase=replica.phase,
        created_at=replica.created_at,
        answers=replica.answers,
        restarting=replica.phase == "serving" and (not replica.loaded or bool(bad and bad.fault)),
        must_leave=_must_leave(replica, bad),
    )


_replicas = ParseCache(_replica)


def snapshot(db: Connection, config: ServerConfig, views: Sequence[NodeView] = ()) -> fleet.Fleet:
    """`views`, of every node and from this transaction, save working out the engines' states again."""
    stored, every = replicas.every(db), nodes.every(db)
    held, overrides = claims.by_node(db), labels.by_node(db)
    engines = {view.id: view.engines for view in views} or installs.states_of_all(db, config, every)
    _gpus.keep_only(engines)
    _replicas.keep_only({replica.id for replica in stored})
    machines = tuple(_node(node, overrides[node.id], engines[node.id], held[node.id]) for node in every)
    bad = BadGpus({node.id: node.machine for node in every})
    budgets = power_budgets.in_force(db, config.facility.budgets)
    return fleet.Fleet(
        nodes=machines,
        models=tuple(_models(db, stored, hardware_of(machines))),
        replicas=tuple(
            _replicas.of(replica.id, replica, bad.under(replica)) for replica in stored if replica.reserved
        ),
        facility=config.facility.model_copy(update={"budgets": budgets}),
        holds=frozenset(hold.domain for hold in holds.every(db)),
    )


def nodes_now(db: Connection, ids: Collection[str]) -> dict[str, fleet.Node]:
    """Some nodes, without their engines."""
    overrides, held = labels.of_nodes(db, ids), claims.on_nodes(db, ids)
    return {id: _node(node, overrides[id], {}, held[id]) for id, node in nodes.among(db, ids).items()}


def replicas_now(db: Connection, ids: Collection[str]) -> dict[str, fleet.Replica]:
    """Those of them that hold a reservation."""
    found = [replica for replica in replicas.among(db, ids).values() if replica.reserved]
    hosts = nodes.among(db, {node for replica in found for node in replica.nodes})
    bad = BadGpus({id: node.machine for id, node in hosts.items()})
    return {replica.id: _replicas.of(replica.id, replica, bad.under(replica)) for replica in found}


def with_claim(seen: fleet.Fleet, id: str, claim: fleet.Claim) -> fleet.Fleet:
    """As it would be with one more claim on that node."""
    changed = (replace(node, claims=(*node.claims, claim)) if node.id == id else node for node in seen.nodes)
    return replace(seen, nodes=tuple(changed))


def rehearse(db: Connection, config: ServerConfig, change: Change[T]) -> tuple[T, fleet.Fleet]:
    """What a change gives, and the fleet that it leaves. It is made in a copy, so `db` is only read."""
    with scratch.copy_of(db) as copy:
        return change(copy), snapshot(copy, config)
