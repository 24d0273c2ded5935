"""The planner's input and output. Plain dataclasses, because a plan may handle thousands of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from llmgw.proto.facility import FacilitySettings
from llmgw.proto.models import Profile

Phase = Literal["pending", "starting", "serving", "stopping", "failed"]
Cause = Literal["unwanted", "replaced", "drain", "preempted", "update"]
"""With the last three, a replica is stopped before another serves in its place."""
Keeps = Literal["all", "last", "keep_serving", "none"]
"""Which healthy replicas with nowhere to go outlive a grace. `last` is `keep_serving`, and at least one."""


@dataclass(frozen=True, slots=True)
class Gpu:
    """A usable GPU, as the planner sees it."""

    index: int
    gpu_class: str | None = None
    memory: int | None = None
    foreign_memory: int = 0
    """Held by processes that are not llmgw's."""
    power_limit: float | None = None
    unified: bool = False
    """It has no memory of its own: what a shard takes of it comes out of the host's."""
    capability: str | None = None
    """Its compute capability, such as 9.0."""


def idle_memory(size: int | None) -> int:
    """The most that others may hold of a GPU that counts as free. A display server takes a few hundred megabytes."""
    return size // 10 if size else 2**30


@dataclass(frozen=True, slots=True)
class Claim:
    """Keeps a node out of service, and says when its replicas must stop."""

    owner: str
    effect: Literal["cordon", "drain"] = "cordon"
    grace_ends: float | None = None
    """When a replica with nowhere to go is stopped, unless `keeps` protects it."""
    deadline: float | None = None
    """When every replica is stopped."""
    keeps: Keeps = "keep_serving"


@dataclass(frozen=True, slots=True)
class Node:
    """A node, as the planner sees it."""

    id: str
    labels: Mapping[str, str] = field(default_factory=dict)
    gpus: tuple[Gpu, ...] = ()
    """The usable ones."""
    memory: int | None = None
    """Host memory, less what other processes use. None sets no limit."""
    engines: frozenset[str] | None = None
    """Installed or on their way. None means all."""
    engine_classes: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For an engine whose build cannot use all of the GPUs: the classes that it can."""
    fabrics: frozenset[str] = frozenset()
    base_power: float | None = None
    measured_power: float | None = None
    claims: tuple[Claim, ...] = ()
    serve: bool = True
    silent: bool = False
    lent: bool = False
    """It counts at its GPUs' full limits."""
    total_memory: int | None = field(default=None, compare=False)
    """All of the host's memory, whoever uses it. Profiles are sized by it, and the planner does not read it."""
    sick_gpus: tuple[Gpu, ...] = field(default=(), compare=False)
    """Those with a fault. Profiles count on their repair, and the planner does not read them."""

    def runs_on(self, engine: str, gpu_class: str) -> bool:
        return engine not in self.engine_classes or gpu_class in self.engine_classes[engine]


@dataclass(frozen=True, slots=True)
class Failure:
    """A replica of the model's current version that failed. It keeps its slot until `retry_at`."""

    nodes: tuple[str, ...]
    retry_at: float


@dataclass(frozen=True, slots=True)
class Fallback:
    """The last version of a model that served."""

    version: int
    profiles: tuple[Profile, ...]
    failures: tuple[Failure, ...] = ()
    have_weights: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Model:
    """Tells the planner how many replicas a model wants, and which profiles they may have."""

    name: str
    replicas: int
    profiles: tuple[Profile, ...]
    version: int = 1
    priority: int = 0
    failures: tuple[Failure, ...] = ()
    keep_serving: int = 0
    fallback: Fallback | None = None
    """Set until a replica of `version` has served, if an earlier version ever did."""
    may_interrupt: bool = False
    """The operator has agreed that its last replica, or one of `keep_serving`, may make room for the update."""
    made_room: bool = False
    """Set by a stop whose cause is `update`, and cleared by the model's next start. It gets the first pick."""
    have_weights: frozenset[str] = frozenset()
    """The nodes that have all files of `version`."""


@dataclass(frozen=True, slots=True)
class Shard:
    """Says where one part of a replica runs: a node, and its GPUs there."""

    node: str
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class MustLeave:
    """Has one replica replaced, replacement first, as a drain does with all of a node's."""

    reason: str
    """A clause that follows "replaced, because", such as "GPU 3 of n1 has a fault"."""
    keeps: Keeps = "all"
    """If it has nowhere to go it is stopped at once, unless this protects it."""


@dataclass(frozen=True, slots=True)
class Replica:
    """Reserves GPUs and memory for one copy of a model, in every phase, until its nodes confirm the stop."""

    id: str
    model: str
    version: int
    profile: Profile
    shards: tuple[Shard, ...]
    phase: Phase = "serving"
    created_at: float = 0.0
    answers: bool = True
    """False once a node of its is silent and its runner has been asked and does not answer either."""
    restarting: bool = False
    """It has served, and its engine is being started again or its GPU has a fault. It keeps its place, but stands
    in for no other."""
    must_leave: MustLeave | None = None


@dataclass(frozen=True, slots=True)
class Fleet:
    """The snapshot that a plan is made from."""

    nodes: tuple[Node, ...] = ()
    models: tuple[Model, ...] = ()
    replicas: tuple[Replica, ...] = ()
    facility: FacilitySettings = field(default_factory=FacilitySettings)
    holds: frozenset[str] = frozenset()
    """Held domains. What drains their nodes is the nodes' claims."""


@dataclass(frozen=True, slots=True)
class Start:
    """A plan's decision to start a replica in a given place."""

    model: str
    version: int
    profile: Profile
    shards: tuple[Shard, ...]


@dataclass(frozen=True, slots=True)
class Stop:
    """A plan's decision to stop a replica."""

    replica: str
    reason: str
    cause: Cause = "unwanted"


@dataclass(frozen=True, slots=True)
class Rejection:
    """Says how many nodes one rule turned down for a replica."""

    rule: str
    count: int
    """How many nodes."""
    detail: str
    domain: str | None = None


@dataclass(frozen=True, slots=True)
class Unplaced:
    """Says why one replica has no place."""

    model: str
    rejections: tuple[Rejection, ...]
    waits: bool = False
    """It gets a place once replicas that are stopping have gone."""
    needs_consent: bool = False
    """It would fit in place of the model's last replica or one of `keep_serving`, given `may_interrupt`."""


@dataclass(frozen=True, slots=True)
class Leaving:
    """A replica that must leave, for a drain or a reason of its own, and has not been told to stop yet."""

    replica: str
    why: str
    """What it waits for, in words."""
    stops_at: float | None = None
    """When it will be stopped though nothing replaces it."""
    blocked: bool = False
    """It cannot move, and no grace will stop it, so an operator should look."""


@dataclass(frozen=True, slots=True)
class Plan:
    """The planner's result: what to start and stop, and what must wait."""

    start: tuple[Start, ...] = ()
    stop: tuple[Stop, ...] = ()
    unplaced: tuple[Unplaced, ...] = ()
    """One entry for each replica."""
    leaving: tuple[Leaving, ...] = ()
    wake_at: float | None = None
    """When the same fleet would get a different plan."""
