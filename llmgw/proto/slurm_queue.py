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

    @property
    def gpus(self) -> int:
        """Of one job."""
        return self.nodes * self.gpus_per_node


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
