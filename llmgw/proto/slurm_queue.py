"""Slurm's queue, as the one machine that reads it reports it."""

from typing import Annotated

from pydantic import Field, StringConstraints

from llmgw.proto.base import Message
from llmgw.proto.names import Sentence

MOST_KINDS = 1000
"""Of waiting jobs. Later kinds are left out until these have started."""
MOST_NODES = 10_000
MOST_RUNNING = 20_000

Name = Annotated[str, StringConstraints(max_length=256)]
Names = Annotated[list[Name], Field(max_length=MOST_NODES)]
Count = Annotated[int, Field(ge=0, lt=2**48)]
Positive = Annotated[int, Field(ge=1, lt=2**48)]
GpuCounts = Annotated[dict[Name, Count], Field(max_length=64)]


class Waiting(Message):
    """Pending jobs that ask for the same things, and that wait only for nodes."""

    count: Positive
    first: Name
    """The id of the one that Slurm would start first."""
    nodes: Positive = 1
    gpus_per_node: Count = 0
    gpu_type: Name | None = None
    mixed_gpus: GpuCounts = Field(default_factory=dict)
    """Where a job names several types: the least of each on each of its nodes."""
    exclusive: bool = False
    """Each takes whole nodes."""
    most_nodes: Count = 0
    """If above `nodes`, Slurm may spread a job over that many to reach its totals."""
    total_gpus: Count = 0
    """On all of a job's nodes together, where it asks per job or per task."""
    gpus_per_task: Positive = 1
    """A node's GPUs count towards `total_gpus` only in such groups."""
    total_cpus: Count = 0
    cpus_per_node: Positive = 1
    total_memory_mib: Count = 0
    memory_mib_per_node: Count = 0
    partitions: Names = Field(default_factory=list)
    """All of a job's nodes are in one of these. Empty means any."""
    required: Names = Field(default_factory=list)
    """A job gets all of these nodes, or only some if they are more than it can take."""
    excluded: Names = Field(default_factory=list)
    features: list[Names] = Field(default_factory=list, max_length=64)
    """A node must have all the features of one of these lists. Empty means any."""
    reservations: Names = Field(default_factory=list)
    """A node must be in one of these. Empty means any."""
    kept_out_of: Names = Field(default_factory=list)
    """Others' reservations that a job would run into if it started now."""
    passed_over: bool = False
    """It has waited so long that Slurm must be keeping the site's free nodes for other jobs."""
    parts: list["Waiting"] = Field(default_factory=list, max_length=128)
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

    id: Name
    nodes: Names
    gpus: Count
    """On all of its nodes together."""
    started_at: float
    ends_by: float | None = None
    """By its time limit."""
    can_requeue: bool = True
    user: Name = ""
    """The login that it runs as."""


class SlurmNode(Message):
    """What Slurm could give jobs on one node."""

    gpus: GpuCounts = Field(default_factory=dict)
    """By Slurm's type, which is empty for GPUs that have none."""
    usable: bool = True
    """False if Slurm would start no job there even once it is lent, as after an operator's drain."""
    gpus_in_use: GpuCounts | None = None
    """None if only the running jobs tell."""
    cpus: Count | None = None
    """None, here and for memory, if it limits no job."""
    cpus_in_use: Count = 0
    memory_mib: Count | None = None
    memory_mib_in_use: Count = 0
    partitions: Names = Field(default_factory=list)
    """Those in which Slurm starts jobs."""
    features: Names = Field(default_factory=list)
    reservations: Names = Field(default_factory=list)
    """Present and future."""
    foreign: bool = False
    """A node of the site that is not llmgw's. Slurm always has it."""


class Queue(Message):
    """What Slurm's jobs want, and what they have."""

    error: Sentence = ""
    """Why the queue could not be read. The rest then says nothing."""
    pending: Count = 0
    """All pending jobs, also those that no node would help."""
    waiting: list[Waiting] = Field(default_factory=list, max_length=MOST_KINDS)
    """In the order of Slurm's priorities."""
    running: list[Running] = Field(default_factory=list, max_length=MOST_RUNNING)
    """Those that have a node of llmgw's."""
    nodes: dict[Name, SlurmNode] = Field(default_factory=dict, max_length=MOST_NODES)
    """All of llmgw's, and those of the site that have room."""
    kill_wait: float = Field(0, ge=0, lt=2**32)
    """Slurm's `KillWait`: the seconds from a requeue's SIGTERM to its SIGKILL."""
