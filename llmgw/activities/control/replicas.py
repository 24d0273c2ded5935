"""The server's half of a replica's life."""

import time

from sqlalchemy import Connection

from llmgw.activities.control.downloads import DOWNLOAD_ATTEMPTS, Downloads
from llmgw.activities.control.operations import read_intent
from llmgw.activities.control.signals import AUTHOR
from llmgw.activities.support import implements
from llmgw.clients.runners import RunnerClient
from llmgw.control.cache.peers import prepare_weights
from llmgw.control.cluster import Cluster
from llmgw.control.models.routes import find_backend
from llmgw.engines import arguments
from llmgw.engines.estimate import as_launched
from llmgw.engines.node_kinds import Hardware
from llmgw.engines.profiles import profiles_of
from llmgw.engines.registry import ENGINES
from llmgw.proto import calls
from llmgw.proto.calls import Ref, ReplicaIntent, ReplicaNote, ShardRef, ShardSpec, Staged, install_ref
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights
from llmgw.store import claims, models, nodes, offers, operations, replica_failures, replicas
from llmgw.store.replicas import Replica
from llmgw.util.errors import Refused, Unavailable


def _with_weights(db: Connection, id: str) -> tuple[Replica, ModelSpec, Weights]:
    replica = replicas.get(db, id)
    if replica is None:
        raise Refused(f"replica {id} is gone")
    version = models.version(db, replica.model, replica.version)
    assert version.weights is not None, "only a model with weights gets replicas"
    return replica, version.spec, version.weights


def _shared_fabric(db: Connection, replica: Replica) -> str | None:
    if len(replica.shards) == 1:
        return None
    each = [set(node.machine.fabrics if (node := nodes.get(db, id)) else ()) for id in replica.nodes]
    if not (shared := set.intersection(*each)):
        raise Refused(f"{', '.join(replica.nodes)} share no fabric; see `fabrics` in their agent.yaml")
    return min(shared)


def _to_launch(db: Connection, replica: Replica, spec: ModelSpec, weights: Weights) -> tuple[Profile, int]:
    """The profile with all of the engine's arguments, and the context."""
    copies = ENGINES[replica.profile.engine].command.layout(replica.profile).data
    used = {
        "env": bool(spec.env),
        "adapters": bool(weights.adapters),
        "projector": bool(weights.projector),
        "data-parallel size": copies > 1,
    }
    capabilities = []
    for shard in replica.shards:
        machine = nodes.require(db, shard.node).machine
        if lacking := [name for name, value in used.items() if value and name not in machine.features]:
            raise Refused(
                f"{shard.node} runs llmgw {machine.release}, which would leave out the model's {lacking[0]}; "
                f"run `llmgw node upgrade {shard.node}`"
            )
        capabilities += [gpu.compute_capability for gpu in machine.gpus if gpu.index in shard.gpus]
    profile = as_launched(spec, weights, replica.profile, next(iter(capabilities), None))
    # One that a restore adopted has no context of its own.
    context = profile.context or profiles_of(spec, weights, Hardware())[0].context
    assert context, "a complete profile has a context"
    return profile, context


def _is_within_limit(weights: Weights, profile: Profile, context: int) -> bool:
    """Where arguments may change the model's limit, only the engine can tell."""
    overridden = arguments.has(profile, *ENGINES[profile.engine].command.LENGTHENS_CONTEXT)
    return weights.shape is not None and context <= weights.shape.max_context and not overridden


def _lacking_engine(db: Connection, replica: Replica) -> list[str]:
    engine = replica.profile.engine
    return [id for id in replica.nodes if not ((node := nodes.get(db, id)) and engine in node.engines)]


def _ended_install(db: Connection, replica: Replica, lacking: list[str]) -> operations.Operation | None:
    """One that has left one of these nodes without the engine."""
    installs = (operations.get(db, install_ref(id, replica.profile.engine).id) for id in lacking)
    return next((install for install in installs if install and install.state == "failed"), None)


def _intent(db: Connection, id: str, generation: int) -> ReplicaIntent:
    replica = replicas.get(db, id)
    if replica is None:
        return ReplicaIntent(generation=generation)
    starting = replica.phase in ("pending", "starting")
    lacking = _lacking_engine(db, replica) if starting else []
    states = [shard.status and shard.status.state for shard in replica.shards]
    lost_a_rank = replica.phase == "failed" or "failed" in states or len(states) < replica.profile.nodes
    return ReplicaIntent(
        generation=generation,
        phase=replica.phase if replica.reserved else None,
        nodes=replica.nodes,
        engine_ready=starting and not lacking,
        install_ended=_ended_install(db, replica, lacking) is not None,
        loaded=replica.loaded,
        detail=replica.detail,
        failed=replica.phase == "failed",
        broken=replica.profile.nodes > 1 and lost_a_rank,
        answers=replica.answers,
        leader_serves=replica.answers and states[0] in ("ready", "stopping"),
        running_on=[
            node
            for node, state in zip(replica.nodes, states, strict=True)
            if state not in (None, "stopped", "failed")
        ],
        read_at=time.time(),
        deadline=min(
            (c.deadline for node in replica.nodes for c in claims.on_node(db, node) if c.deadline),
            default=None,
        ),
    )


class Replicas:
    """The activities of `Replica` that run on a server."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._store = cluster.store
        self._timings = cluster.config.timings
        self._downloads = Downloads(cluster.store)

    @implements(calls.READ_REPLICA)
    async def read_replica(self, ref: Ref) -> ReplicaIntent:
        return await read_intent(
            self._store, ref, lambda db, generation: _intent(db, ref.subject, generation)
        )

    @implements(calls.BEGIN_REPLICA)
    async def begin_replica(self, ref: Ref) -> None:
        await self._store.write(replicas.begin, ref.subject)

    @implements(calls.GIVE_UP_ON_ENGINE)
    async def give_up_on_engine(self, ref: Ref) -> None:
        def give_up(db: Connection) -> None:
            replica = replicas.get(db, ref.subject)
            install = _ended_install(db, replica, _lacking_engine(db, replica)) if replica else None
            if install and install.cancelled:
                replicas.stop(db, ref.subject, f"its engine is not installed: {install.step}")
            elif install:
                replica_failures.fail(db, ref.subject, install.step, self._timings.replica_retry)

        await self._store.write(give_up)

    @implements(calls.PREPARE_WEIGHTS, give_up_after=DOWNLOAD_ATTEMPTS)
    async def prepare_weights(self, ref: Ref) -> Staged:
        replica, spec, weights = await self._store.read(_with_weights, ref.subject)
        profile, context = await self._store.read(_to_launch, replica, spec, weights)
        served = await self._downloads.run(
            f"{replica.model}/{replica.version}/{profile.engine}",
            ref,
            lambda tell: prepare_weights(self._cluster.cache, weights, tell, profile.engine),
        )
        await self._store.write(offers.grant_weights, ref.id, replica.nodes, weights, served)
        fabric = await self._store.read(_shared_fabric, replica)
        shards = [
            ShardSpec(
                replica=replica.id,
                node=shard.node,
                model=replica.model,
                task=weights.task,
                context=context,
                profile=profile,
                has_env=bool(spec.env),
                context_checked=_is_within_limit(weights, profile, context),
                gpus=shard.gpus,
                load_timeout=self._timings.engine_load,
                backoff=self._timings.engine_backoff,
                finish_streams=self._timings.finish_streams,
                stall=self._timings.engine_stall,
                rank=rank,
                fabric=fabric,
            )
            for rank, shard in enumerate(replica.shards)
        ]
        return Staged(shards=shards, weights=served)

    @implements(calls.PROVE_AND_ROUTE, give_up_after=6)
    async def prove_and_route(self, ref: Ref) -> None:
        replica, _, weights = await self._store.read(_with_weights, ref.subject)
        backend = await self._store.read(find_backend, replica)
        if backend is None:
            raise Unavailable("its node has not reported a runner")
        async with RunnerClient(self._cluster.credentials) as runners:
            await runners.prove(backend, replica.model, weights.task)
        await self._store.write(replicas.route, replica.id)

    @implements(calls.ASK_TO_STOP)
    async def ask_to_stop(self, note: ReplicaNote) -> None:
        await self._store.write(replicas.stop, note.replica, note.detail, AUTHOR)

    @implements(calls.FAIL_REPLICA)
    async def fail_replica(self, note: ReplicaNote) -> None:
        await self._store.write(replica_failures.fail, note.replica, note.detail, self._timings.replica_retry)

    @implements(calls.RELEASE_SHARD)
    async def release_shard(self, shard: ShardRef) -> None:
        await self._store.write(replicas.release_shard, shard.replica, shard.node)

    @implements(calls.RELEASE_REPLICA)
    async def release_replica(self, ref: Ref) -> None:
        await self._store.write(replicas.release, ref.subject)
