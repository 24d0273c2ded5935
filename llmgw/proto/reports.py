"""What a node says about itself. A node is not trusted, so every field is typed and bounded."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from llmgw.proto.base import Message
from llmgw.proto.gpu_faults import MOST_XIDS, GpuFault
from llmgw.proto.names import EngineName, FabricName, Host, ReplicaId, Sentence, Word, engine_named
from llmgw.proto.runner import RunnerStatus
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.slurm_queue import Count, Queue

REPORT_EVERY = 2.0
FEATURES = (
    "adapters",
    "confirm_empty",
    "data-parallel size",
    "env",
    "gpu faults",
    "maintenance",
    "projector",
    "uninstall",
)
"""What an agent of an earlier release would refuse, or pass over in silence."""

Bytes = Annotated[int, Field(ge=0, lt=2**60)]
Watts = Annotated[float, Field(ge=0, lt=10**6)]
Version = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,5}(\.[0-9]{1,5}){1,3}$")]


def _known_engines(given: object) -> object:
    """A later release may know more of them. That must not cost the node its whole report."""
    if isinstance(given, dict):
        return {name: value for name, value in given.items() if engine_named(name)}
    return [name for name in given if engine_named(name)] if isinstance(given, list) else given


KnownEngines = BeforeValidator(_known_engines)


class Gpu(Message):
    """Describes one GPU of a node."""

    index: int = Field(ge=0, lt=1024)
    """nvidia-smi's when the GPU was first seen. It stays the same when a GPU before it disappears."""
    minor: int | None = Field(None, ge=0, lt=2**20)
    """The N of /dev/nvidiaN, which is not the index."""
    uuid: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9-]{1,80}$")] | None = None
    name: Word | None = None
    gpu_class: Word | None = None
    compute_capability: Version | None = None
    memory: Bytes | None = None
    unified_memory: bool = False
    """It has no memory of its own, and takes the host's."""
    power_limit: Watts | None = None
    unusable: Sentence | None = None
    """Why llmgw leaves it alone."""
    serial: Word | None = None
    fault: GpuFault | None = None
    """With one, it is also `unusable`."""
    harmless_xids: list[Annotated[int, Field(ge=0, lt=10**4)]] = Field(
        default_factory=list, max_length=MOST_XIDS
    )
    """The codes that it has logged since the boot, and that ask for nothing."""


class TrialReport(Message):
    """The node's last try of a new release."""

    attempt: Word
    old: Word
    new: Word
    state: Word
    """armed, trying, and then kept, or else undoing and undone."""
    cause: Word = ""
    """Of a rollback: crash, timeout, reboot or interrupted."""
    why: Sentence = ""

    @property
    def open(self) -> bool:
        return self.state not in ("kept", "undone")


class Machine(Message):
    """Describes a node's hardware and settings, which change only when someone changes them."""

    release: Word
    """The bundle's name. For an agent that runs from no bundle, the version."""
    features: list[Word] = Field(default_factory=list, max_length=64)
    """Those of `FEATURES` that its release has."""
    upgradable: bool = False
    """`node add` installed it, so it can replace itself."""
    own_unit: bool = False
    """Its agent runs as root in llmgw's unit, so it may run scripts and reboot."""
    runs_script: bool = False
    """A roll's script has outlasted the activity that started it."""
    services: list[Word] = Field(default_factory=list, max_length=8)
    """Which of `server` and `gateway` have a unit on the machine."""
    trial: TrialReport | None = None
    address: Host
    platform: Literal["linux-64", "linux-aarch64"]
    glibc: Annotated[str, StringConstraints(pattern=r"^[0-9]{1,3}\.[0-9]{1,3}$")]
    kernel: Word = ""
    cpus: int = Field(ge=1, lt=2**20)
    memory: Bytes
    gpus: list[Gpu] = Field(default_factory=list, max_length=64)
    driver_version: Version | None = None
    cuda_version: Version | None = None
    """The newest that the driver supports."""
    labels: dict[Word, Word] = Field(default_factory=dict, max_length=256)
    base_power: Watts | None = None
    serve: bool = True
    node_exporter: bool = True
    fabrics: list[FabricName] = Field(default_factory=list, max_length=64)
    disabled_engines: Annotated[list[EngineName], KnownEngines] = Field(default_factory=list, max_length=8)
    machine_id: Word = ""
    boot_id: Word = ""
    setup: Word = ""
    """The run of `node add` that started this agent."""


class GpuLoad(Message):
    """The present power draw and foreign memory of one GPU."""

    index: int = Field(ge=0, lt=1024)
    power_draw: Watts | None = None
    foreign_memory: Bytes | None = None
    """What processes other than this node's engines hold."""


class Load(Message):
    """Gives a node's present use of memory and power. A change of it never wakes the planner."""

    foreign_memory: Bytes = 0
    """Host memory that processes other than this node's engines hold."""
    gpus: list[GpuLoad] = Field(default_factory=list, max_length=64)
    """Only those that answered the last poll."""
    power: Watts | None = None
    """The whole machine's draw, as its management controller measures it."""


class Health(Message):
    """Lists what is wrong with a node."""

    problems: list[Sentence] = Field(default_factory=list, max_length=128)
    """While there is any, the node has a `health` claim."""


class InstalledEngine(Message):
    """Says which version and build of an engine a node has."""

    version: Word
    build: Word | None = None
    asked: Word | None = None
    """The version as the server named it, which may be a range."""
    supplied: bool = False
    """By the operator, so llmgw installs no other."""
    problem: Sentence | None = None
    """Why a supplied one cannot be run."""


class Part(Message):
    """What a shard is and takes. A store that was restored from before its start has no other source."""

    engine: EngineName | None = None
    rank: int = Field(0, ge=0, lt=256)
    ranks: int = Field(1, ge=1, le=256)
    gpu_memory: Bytes | None = None
    """Of each GPU. None takes them whole."""
    memory: Bytes | None = None
    power: Watts | None = None


class ShardReport(Part):
    """Tells the server about one shard in a node's ledger, and its runner's status."""

    model: Word
    gpus: list[int] = Field(default_factory=list, max_length=64)
    status: RunnerStatus | None = None
    """None while its runner is being started."""


class NodeReport(Message):
    """Tells the server a node's observed state.

    The first report on a stream has every section. Later ones have only those that changed.
    """

    machine: Machine | None = None
    load: Load | None = None
    health: Health | None = None
    slurm: SlurmReport | None = None
    slurm_queue: Queue | None = None
    """From the machine that reads it, with Slurm's names for the nodes."""
    slurm_requeues: Count | None = None
    """How many jobs this node has requeued since it was installed."""
    engines: Annotated[dict[EngineName, InstalledEngine], KnownEngines] | None = None
    shards: Annotated[dict[ReplicaId, ShardReport], Field(max_length=1024)] | None = None

    def changes_since(self, earlier: "NodeReport") -> "NodeReport":
        changed = {name: value for name, value in self if value != getattr(earlier, name)}
        return NodeReport(**changed)
