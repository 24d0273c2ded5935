"""The fleet file, which `llmgw plan` reads and `llmgw ctl export` writes. Times count from when it is planned."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field, model_validator

from llmgw.proto.base import Settings
from llmgw.proto.facility import Domain, FacilitySettings
from llmgw.proto.fleet import Keeps, Phase
from llmgw.proto.models import ModelSpec, Profile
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
    first: int | None = Field(None, ge=0, le=MAX_GPUS)
    """Left out, the group follows the one before."""
    gpu_class: Name | None = Field(None, alias="class")
    memory: Size | None = None
    power_limit: Power | None = None
    foreign_memory: Size = 0
    unified: bool = False
    capability: str | None = Field(None, coerce_numbers_to_str=True)
    """The compute capability, such as 9.0."""

    model_config = Settings.model_config | {"serialize_by_alias": True}


class ClaimEntry(Settings):
    owner: Name = "operator"
    effect: Literal["cordon", "drain"] = "cordon"
    grace: Duration | None = None
    deadline: Duration | None = None
    keeps: Keeps = "keep_serving"


class NodeEntry(Settings):
    id: NodeId
    labels: Labels = Field(default_factory=dict)
    gpus: GpuGroup | list[GpuGroup] = Field(default_factory=list)
    memory: Size | None = None
    engines: list[EngineName] | None = None
    """Left out, it has them all."""
    engine_classes: dict[EngineName, list[str]] = Field(default_factory=dict)
    """For an engine whose build cannot use all of the GPUs: the classes that it can."""
    base_power: Power | None = None
    measured_power: Power | None = None
    fabrics: list[FabricName] = Field(default_factory=list)
    claims: list[ClaimEntry] = Field(default_factory=list)
    serve: bool = True
    silent: bool = False
    lent: bool = False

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
    nodes: list[NodeId]
    retry_in: Duration = 0.0


class FallbackEntry(Settings):
    version: int = Field(ge=1)
    profiles: list[Profile] = Field(min_length=1)
    failures: list[FailureEntry] = Field(default_factory=list)


class ModelEntry(ModelSpec):
    version: int = Field(1, ge=1)
    failures: list[FailureEntry] = Field(default_factory=list)
    fallback: FallbackEntry | None = None
    may_interrupt: bool = False
    made_room: bool = False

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
    node: NodeId
    gpus: list[int] = Field(default_factory=list)


class ReplicaEntry(Settings):
    id: Name
    model: Name
    shards: list[ShardEntry] = Field(min_length=1)
    version: int | None = Field(None, ge=1)
    """Left out, it is the model's."""
    profile: Profile | None = None
    """Left out, it is the model's first."""
    phase: Phase = "serving"
    created_at: float = Field(0.0, allow_inf_nan=False)
    """Only its order among the replicas matters."""
    answers: bool = True
    restarting: bool = False

    @model_validator(mode="after")
    def _distinct_shards(self) -> Self:
        _once((shard.node for shard in self.shards), "node")
        for shard in self.shards:
            _once(shard.gpus, "GPU index")
        return self


class FleetFile(Settings):
    nodes: list[NodeEntry] = Field(default_factory=list)
    facility: FacilitySettings = Field(default_factory=FacilitySettings)
    holds: list[Domain] = Field(default_factory=list)
    models: list[ModelEntry] = Field(default_factory=list)
    replicas: list[ReplicaEntry] = Field(default_factory=list)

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
