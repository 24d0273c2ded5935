"""The fleet file, which `llmgw plan` reads and `llmgw ctl export` writes. Times count from when it is planned."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field, model_validator

from llmgw.proto.base import Settings
from llmgw.proto.facility import Domain, FacilitySettings
from llmgw.proto.fleet import Keeps, Phase
from llmgw.proto.models import ModelSpec, Profile, ReplicaRange
from llmgw.proto.names import EngineName, FabricName, Labels, Name, NodeId
from llmgw.proto.units import Duration, Power, Size
from llmgw.util.errors import did_you_mean

MAX_GPUS = 1024


def _once(names: Iterable[object], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{what} {name!r} appears {count} times; rename or remove all but one")


class GpuGroup(Settings):
    """Equal GPUs with consecutive indexes."""

    count: int = Field(ge=0, le=MAX_GPUS)
    """How many GPUs the group has."""
    first: int | None = Field(None, ge=0, le=MAX_GPUS)
    """The index of its first GPU. Default: it follows the group before."""
    gpu_class: Name | None = Field(None, alias="class")
    """The GPUs' class, such as `h100`."""
    memory: Size | None = None
    """Each GPU's memory."""
    power_limit: Power | None = None
    """Each GPU's power limit."""
    foreign_memory: Size = 0
    """How much of each GPU other programs hold."""
    unified: bool = False
    """Whether the GPUs use the host's memory."""
    capability: str | None = Field(None, coerce_numbers_to_str=True)
    """The compute capability, such as 9.0."""

    model_config = Settings.model_config | {"serialize_by_alias": True}


class ClaimEntry(Settings):
    """A cordon or a drain on a node of a fleet file."""

    owner: Name = "operator"
    """Who put the claim."""
    effect: Literal["cordon", "drain"] = "cordon"
    """Whether it only keeps new replicas off, or also moves running ones away."""
    grace: Duration | None = None
    """When replicas with nowhere to go are stopped, counted from now."""
    deadline: Duration | None = None
    """When every replica is stopped, counted from now."""
    keeps: Keeps = "keep_serving"
    """What the grace leaves serving. `last` is the model's `keep_serving`, and at least one replica."""


class NodeEntry(Settings):
    """A node of a fleet file."""

    id: NodeId
    """The node's id."""
    labels: Labels = Field(default_factory=dict)
    """Its labels, such as `{llmgw.io/rack: r1}`."""
    gpus: GpuGroup | list[GpuGroup] = Field(default_factory=list)
    """A group of equal GPUs, or a list of groups."""
    memory: Size | None = None
    """Its host memory. Default: no limit."""
    engines: list[EngineName] | None = None
    """The engines that it has. Default: all."""
    engine_classes: dict[EngineName, list[str]] = Field(default_factory=dict)
    """For an engine whose build cannot use all of the GPUs, the classes that it can use."""
    base_power: Power | None = None
    """What it draws with its GPUs idle."""
    measured_power: Power | None = None
    """What it draws now."""
    fabrics: list[FabricName] = Field(default_factory=list)
    """The fabrics that it is on."""
    claims: list[ClaimEntry] = Field(default_factory=list)
    """What keeps it out of service."""
    serve: bool = True
    """Whether it takes replicas."""
    silent: bool = False
    """Whether it has stopped reporting."""
    lent: bool = False
    """Whether Slurm has it."""

    def indexed_gpus(self) -> list[tuple[int, GpuGroup]]:
        found: list[tuple[int, GpuGroup]] = []
        for group in self.gpus if isinstance(self.gpus, list) else [self.gpus]:
            first = group.first if group.first is not None else found[-1][0] + 1 if found else 0
            found += [(index, group) for index in range(first, first + group.count)]
            if len(found) > MAX_GPUS:
                raise ValueError(f"a node has at most {MAX_GPUS} GPUs")
        return found

    @model_validator(mode="after")
    def _distinct_gpus(self) -> Self:
        _once((index for index, _ in self.indexed_gpus()), "GPU index")
        return self


class FailureEntry(Settings):
    """Where a model of a fleet file has lately failed to start."""

    nodes: list[NodeId]
    """Where the replica failed."""
    retry_in: Duration = 0.0
    """How long until it is replaced."""


class FallbackEntry(Settings):
    """The earlier version that a model of a fleet file falls back to."""

    version: int = Field(ge=1)
    """Its number."""
    profiles: list[Profile] = Field(min_length=1)
    """Its profiles."""
    failures: list[FailureEntry] = Field(default_factory=list)
    """Its failed replicas."""


class ModelEntry(ModelSpec):
    """A model of a fleet file, with the state of its rollout."""

    version: int = Field(1, ge=1)
    """The number of the model's present version."""
    failures: list[FailureEntry] = Field(default_factory=list)
    """The failed replicas of that version."""
    fallback: FallbackEntry | None = None
    """The last version that served, while the present one has not."""
    may_interrupt: bool = False
    """Whether the update may stop the only replica, or go below `keep_serving`."""
    made_room: bool = False
    """Whether the update has stopped an old replica, whose room the model then gets first."""
    scaling: ReplicaRange | None = None
    """The range that `--replay` scales it in, where `replicas` is its present number."""

    @property
    def replayed(self) -> ModelSpec:
        """The model as a replay runs it."""
        return self.model_copy(update={"replicas": self.scaling}) if self.scaling and not self.range else self

    @model_validator(mode="after")
    def _run_or_routed(self) -> Self:
        """Takes the place of the check in `ModelSpec`, whose advice is to add a `source`."""
        if self.endpoints and (self.source or self.profiles):
            raise ValueError(
                "`endpoints` are servers that llmgw does not run; remove `source` and `profiles`"
            )
        if not (self.endpoints or self.profiles):
            raise ValueError(
                f"model {self.name} has no profile, and `plan` reads no weights to derive one; add one, such as "
                "`profiles: [{gpus: 1}]`, or start from the file that `llmgw ctl export` writes"
            )
        return self


class ShardEntry(Settings):
    """The part of a replica that is on one node."""

    node: NodeId
    """The node's id."""
    gpus: list[int] = Field(default_factory=list)
    """The indexes of the GPUs that it has there."""


class ReplicaEntry(Settings):
    """A replica that a fleet file gives as running already."""

    id: Name
    """The replica's id."""
    model: Name
    """Its model's name."""
    shards: list[ShardEntry] = Field(min_length=1)
    """Its part on each of its nodes."""
    version: int | None = Field(None, ge=1)
    """The version that it runs. Default: the model's."""
    profile: Profile | None = None
    """The profile that it runs. Default: the model's first."""
    phase: Phase = "serving"
    """How far it has got."""
    created_at: float = Field(0.0, allow_inf_nan=False)
    """When it was made. Only its order among the replicas matters."""
    answers: bool = True
    """Whether it still answers when its node is silent."""
    restarting: bool = False
    """Whether its engine is being started again."""

    @model_validator(mode="after")
    def _distinct_shards(self) -> Self:
        _once((shard.node for shard in self.shards), "node")
        for shard in self.shards:
            _once(shard.gpus, "GPU index")
        return self


class FleetFile(Settings):
    """A fleet on paper, which `llmgw plan` places replicas on."""

    nodes: list[NodeEntry] = Field(default_factory=list)
    """The machines."""
    facility: FacilitySettings = Field(default_factory=FacilitySettings)
    """Power caps, as in `server.yaml`."""
    holds: list[Domain] = Field(default_factory=list)
    """The domains that are held, such as `rack:r1`."""
    models: list[ModelEntry] = Field(default_factory=list)
    """The models, as in a model file. Each needs a profile, since `plan` reads no weights."""
    replicas: list[ReplicaEntry] = Field(default_factory=list)
    """The replicas that run already."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _once((node.id for node in self.nodes), "node")
        _once((model.name for model in self.models), "model")
        _once((replica.id for replica in self.replicas), "replica")
        nodes, models = {node.id for node in self.nodes}, {m.name for m in self.models if m.profiles}
        for replica in self.replicas:
            if replica.profile is None and replica.model not in models:
                raise ValueError(
                    f"replica {replica.id} is of {replica.model!r}, which is not under `models`"
                    f"{did_you_mean(replica.model, models)}; add the model, or remove the replica"
                )
            for shard in replica.shards:
                if shard.node not in nodes:
                    raise ValueError(
                        f"replica {replica.id} is on {shard.node!r}, which is not under `nodes`"
                        f"{did_you_mean(shard.node, nodes)}; add the node, or remove the replica"
                    )
        return self
