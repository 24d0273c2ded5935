"""What the lending policy knows when it decides."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from llmgw.proto.fleet import Fleet, Node
from llmgw.proto.slurm import Phase
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.slurm_queue import Queue, Running
from llmgw.slurm.lending import claim_in_the_way


@dataclass(frozen=True, slots=True)
class Member:
    """One of Slurm's nodes, and how far the policy may deal with it."""

    phase: Phase = "llmgw"
    by_demand: bool = False
    """The policy has lent it, and no operator or schedule has spoken for it since."""
    off_limits: str | None = None
    """Why the policy may not lend it."""
    has_notice: bool = False
    """It is being reclaimed, and its jobs are requeued rather than left to end."""
    stuck: str | None = None
    """It is being lent, and this is why one of its replicas cannot move."""


@dataclass(frozen=True, slots=True)
class Scaled:
    """A model that scales on its load. The sizes are in replicas."""

    peak: int
    """The most that its load has filled of late, and at least its minimum."""
    most: int
    down_after: float


@dataclass(frozen=True)
class Situation:
    """The fleet, the models' load and Slurm's queue at one moment."""

    now: float
    settings: AutoSettings
    fleet: Fleet
    members: Mapping[str, Member]
    queue: Queue
    scaled: Mapping[str, Scaled] = field(default_factory=dict)
    load_known: bool = True

    @property
    def unknown(self) -> str | None:
        """Which of the two demands is not known, if any."""
        if self.queue.error:
            return f"Slurm's queue is unread ({self.queue.error})"
        return "a gateway is silent, so the load is unknown" if self.scaled and not self.load_known else None

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.id: node for node in self.fleet.nodes}

    @cached_property
    def jobs(self) -> Mapping[str, list[Running]]:
        """By node."""
        found = defaultdict(list)
        for job in self.queue.running:
            for node in job.nodes:
                found[node].append(job)
        return dict(found)

    def is_fit(self, node: str) -> bool:
        """Whether it is heard from, and no hold, drain or fault keeps jobs off it."""
        return not self.nodes[node].silent and not claim_in_the_way(self.nodes[node].claims)

    def must_wait_for_jobs(self, node: str) -> bool:
        """Whether it has a job that even a notice does not end."""
        return not self.settings.cancel_jobs and not all(job.can_requeue for job in self.jobs.get(node, ()))
