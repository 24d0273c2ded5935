"""Slurm's queue, as the one machine that reads it reports it."""

from pydantic import Field

from llmgw.proto.base import Message


class Waiting(Message):
    """Pending jobs that ask for the same things, and that wait only for nodes."""

    count: int = Field(ge=1)
    first: str
    """The id of the one that Slurm would start first."""
    nodes: int = 1
    gpus_per_node: int = 0
    gpu_type: str | None = None
    exclusive: bool = False
    """Each takes whole nodes."""
    most_nodes: int = 0
    """If above `nodes`, Slurm may spread a job over that many to reach its totals."""
    total_gpus: int = 0
    """On all of a job's nodes together, where it asks per job or per task."""
    gpus_per_task: int = 1
    """A node's GPUs count towards `total_gpus` only in such groups."""
    total_cpus: int = 0
    cpus_per_node: int = 1
    total_memory_mib: int = 0
    memory_mib_per_node: int = 0
    partitions: list[str] = Field(default_factory=list)
    """All of a job's nodes are in one of these. Empty means any."""
    required: list[str] = Field(default_factory=list)
    """A job gets all of these nodes, or only some if they are more than it can take."""
    excluded: list[str] = Field(default_factory=list)
    features: list[list[str]] = Field(default_factory=list)
    """A node must have all the features of one of these lists. Empty means any."""
    reservations: list[str] = Field(default_factory=list)
    """A node must be in one of these. Empty means any."""
    kept_out_of: list[str] = Field(default_factory=list)
    """Others' reservations that a job would run into if it started now."""
    parts: list["Waiting"] = Field(default_factory=list)
    """The other components of a heterogeneous job, which start with it on nodes of their own."""

    @property
    def own_gpus(self) -> int:
        """Of one job, without its `parts`."""
        return max(self.nodes * self.gpus_per_node, self.total_gpus)

    @property
    def gpus(self) -> int:
        """Of one job."""
        return self.own_gpus + sum(part.gpus for part in self.parts)


class Running(Message):
    """A job that has nodes."""

    id: str
    nodes: list[str]
    gpus: int
    """On all of its nodes together."""
    started_at: float
    ends_by: float | None = None
    """By its time limit."""
    can_requeue: bool = True


class SlurmNode(Message):
    """What Slurm could give jobs on one node."""

    gpus: dict[str, int] = Field(default_factory=dict)
    """By Slurm's type, which is empty for GPUs that have none."""
    usable: bool = True
    """False if Slurm would start no job there even once it is lent, as after an operator's drain."""
    gpus_in_use: dict[str, int] | None = None
    """None if only the running jobs tell."""
    cpus: int | None = None
    """None, here and for memory, if it limits no job."""
    cpus_in_use: int = 0
    memory_mib: int | None = None
    memory_mib_in_use: int = 0
    partitions: list[str] = Field(default_factory=list)
    """Those that are up."""
    features: list[str] = Field(default_factory=list)
    reservations: list[str] = Field(default_factory=list)
    """Present and future."""
    foreign: bool = False
    """A node of the site that is not llmgw's. Slurm always has it."""


class Queue(Message):
    """What Slurm's jobs want, and what they have."""

    error: str = ""
    """Why the queue could not be read. The rest then says nothing."""
    pending: int = 0
    """All pending jobs, also those that no node would help."""
    waiting: list[Waiting] = Field(default_factory=list)
    """In the order of Slurm's priorities."""
    running: list[Running] = Field(default_factory=list)
    nodes: dict[str, SlurmNode] = Field(default_factory=dict)
    kill_wait: float = 0
    """Slurm's `KillWait`: the seconds from a requeue's SIGTERM to its SIGKILL."""
