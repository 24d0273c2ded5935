"""Between the fleet file and the planner's terms. `now` is the moment from which the file's times count."""

from collections.abc import Iterable
from dataclasses import replace

from llmgw.config.fleet_file import (
    ClaimEntry,
    FailureEntry,
    FallbackEntry,
    FleetFile,
    GpuGroup,
    ModelEntry,
    NodeEntry,
    ReplicaEntry,
    ShardEntry,
)
from llmgw.proto.fleet import Claim, Failure, Fallback, Fleet, Gpu, Model, Node, Replica, Shard


def to_fleet(file: FleetFile, now: float = 0.0) -> Fleet:
    models = {entry.name: _model(entry, now) for entry in file.models if not entry.endpoints}
    replicas = (
        Replica(
            id=entry.id,
            model=entry.model,
            version=entry.version or (models[entry.model].version if entry.model in models else 1),
            profile=entry.profile or models[entry.model].profiles[0],
            shards=tuple(Shard(shard.node, tuple(shard.gpus)) for shard in entry.shards),
            phase=entry.phase,
            created_at=entry.created_at,
            answers=entry.answers,
            restarting=entry.restarting,
        )
        for entry in file.replicas
    )
    nodes = tuple(_node(entry, now) for entry in file.nodes)
    return Fleet(nodes, tuple(models.values()), tuple(replicas), file.facility, frozenset(file.holds))


def _node(entry: NodeEntry, now: float) -> Node:
    def at(seconds: float | None) -> float | None:
        return None if seconds is None else now + seconds

    return Node(
        id=entry.id,
        labels=entry.labels,
        gpus=tuple(
            Gpu(
                index,
                each.gpu_class,
                each.memory,
                each.foreign_memory,
                each.power_limit,
                each.unified,
                each.capability,
            )
            for index, each in entry.indexed_gpus()
        ),
        memory=entry.memory,
        engines=None if entry.engines is None else frozenset(entry.engines),
        engine_classes={name: frozenset(map(str.lower, each)) for name, each in entry.engine_classes.items()},
        fabrics=frozenset(entry.fabrics),
        base_power=entry.base_power,
        measured_power=entry.measured_power,
        claims=tuple(Claim(c.owner, c.effect, at(c.grace), at(c.deadline), c.keeps) for c in entry.claims),
        serve=entry.serve,
        silent=entry.silent,
        lent=entry.lent,
    )


def _model(entry: ModelEntry, now: float) -> Model:
    def failures(entries: Iterable[FailureEntry]) -> tuple[Failure, ...]:
        return tuple(Failure(tuple(each.nodes), now + each.retry_in) for each in entries)

    old = entry.fallback
    return Model(
        name=entry.name,
        replicas=entry.wanted,
        profiles=tuple(entry.profiles),
        version=entry.version,
        priority=entry.priority,
        failures=failures(entry.failures),
        keep_serving=entry.keep_serving,
        fallback=Fallback(old.version, tuple(old.profiles), failures(old.failures)) if old else None,
        may_interrupt=entry.may_interrupt,
        made_room=entry.made_room,
    )


def to_file(fleet: Fleet, now: float = 0.0) -> FleetFile:
    models = {model.name: model for model in fleet.models}
    nodes = {node.id for node in fleet.nodes}
    replicas = (_replica_entry(each, nodes) for each in fleet.replicas)
    return FleetFile(
        nodes=[_node_entry(node, now) for node in sorted(fleet.nodes, key=lambda node: node.id)],
        facility=fleet.facility,
        holds=sorted(fleet.holds),
        models=[_model_entry(models[name], now) for name in sorted(models)],
        replicas=sorted(filter(None, replicas), key=lambda entry: (entry.model, entry.id)),
    )


def _groups(gpus: Iterable[Gpu]) -> list[GpuGroup]:
    runs: list[list[Gpu]] = []
    for gpu in sorted(gpus, key=lambda gpu: gpu.index):
        if runs and replace(gpu, index=gpu.index - 1) == runs[-1][-1]:
            runs[-1].append(gpu)
        else:
            runs.append([gpu])
    groups, follows = [], 0
    for run in runs:
        gpu = run[0]
        groups.append(
            GpuGroup(
                count=len(run),
                first=None if gpu.index == follows else gpu.index,
                gpu_class=gpu.gpu_class,
                memory=gpu.memory,
                power_limit=gpu.power_limit,
                foreign_memory=gpu.foreign_memory,
                unified=gpu.unified,
                capability=gpu.capability,
            )
        )
        follows = gpu.index + len(run)
    return groups


def _node_entry(node: Node, now: float) -> NodeEntry:
    def left(moment: float | None) -> float | None:
        return None if moment is None else _left(moment, now)

    groups = _groups(node.gpus)
    return NodeEntry(
        id=node.id,
        labels=dict(sorted(node.labels.items())),
        gpus=groups[0] if len(groups) == 1 else groups,
        memory=node.memory,
        engines=None if node.engines is None else sorted(node.engines),
        engine_classes={name: sorted(each) for name, each in node.engine_classes.items()},
        base_power=node.base_power,
        measured_power=node.measured_power,
        fabrics=sorted(node.fabrics),
        claims=[
            ClaimEntry(
                owner=c.owner,
                effect=c.effect,
                grace=left(c.grace_ends),
                deadline=left(c.deadline),
                keeps=c.keeps,
            )
            for c in node.claims
        ],
        serve=node.serve,
        silent=node.silent,
        lent=node.lent,
    )


def _left(moment: float, now: float) -> float:
    return max(0.0, round(moment - now, 3))


def _model_entry(model: Model, now: float) -> ModelEntry:
    def failures(found: Iterable[Failure]) -> list[FailureEntry]:
        return [FailureEntry(nodes=list(each.nodes), retry_in=_left(each.retry_at, now)) for each in found]

    old = model.fallback
    return ModelEntry(
        name=model.name,
        replicas=model.replicas,
        priority=model.priority,
        keep_serving=model.keep_serving,
        profiles=list(model.profiles),
        version=model.version,
        failures=failures(model.failures),
        fallback=old
        and FallbackEntry(version=old.version, profiles=list(old.profiles), failures=failures(old.failures)),
        may_interrupt=model.may_interrupt,
        made_room=model.made_room,
    )


def _replica_entry(replica: Replica, nodes: set[str]) -> ReplicaEntry | None:
    shards = [
        ShardEntry(node=each.node, gpus=list(each.gpus)) for each in replica.shards if each.node in nodes
    ]
    if not shards:
        return None
    # Version and profile are always written, so that editing a model in the file leaves its replicas as they run.
    return ReplicaEntry(
        id=replica.id,
        model=replica.model,
        shards=shards,
        version=replica.version,
        profile=replica.profile,
        phase=replica.phase if len(shards) == len(replica.shards) else "stopping",
        created_at=replica.created_at,
        answers=replica.answers,
        restarting=replica.restarting,
    )
