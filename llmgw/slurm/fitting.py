"""Whether a waiting job fits on nodes, and what it would take of each. It estimates what Slurm will do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llmgw.proto.slurm_queue import SlurmNode, Waiting

PLENTY = 10**15


@dataclass(slots=True)
class Capacity:
    """What is still free on one node."""

    name: str
    node: SlurmNode
    gpus: dict[str, int]
    cpus: int
    memory_mib: int
    busy: bool

    @classmethod
    def of(cls, name: str, node: SlurmNode, gpus_of_jobs: int | None) -> "Capacity":
        """`gpus_of_jobs` is None if no job runs there."""
        free = cls(
            name,
            node,
            dict(node.gpus),
            PLENTY if node.cpus is None else node.cpus - node.cpus_in_use,
            PLENTY if node.memory_mib is None else node.memory_mib - node.memory_mib_in_use,
            busy=gpus_of_jobs is not None or node.cpus_in_use > 0,
        )
        if node.gpus_in_use is None:
            free.take_gpus(None, gpus_of_jobs or 0)
        else:
            for kind, count in node.gpus_in_use.items():
                free.take_gpus(kind or None, count)
        return free

    def free_gpus(self, kind: str | None) -> int:
        return sum(self.gpus.values()) if kind is None else self.gpus.get(kind, 0)

    def take_gpus(self, kind: str | None, count: int) -> None:
        for each, free in self.gpus.items():
            if kind in (None, each):
                self.gpus[each] = max(free - count, 0)
                count = max(count - free, 0)


class Request:
    """What one job, or one component of a heterogeneous job, asks of its nodes."""

    def __init__(self, job: Waiting) -> None:
        self.job = job
        self.most_nodes = max(job.nodes, job.most_nodes)
        self.gpus = job.own_gpus
        self.cpus = max(job.total_cpus, job.nodes * job.cpus_per_node, 1)
        self.memory_mib = max(job.total_memory_mib, job.nodes * job.memory_mib_per_node)
        self._least_gpus = max(job.gpus_per_node, job.gpus_per_task) if self.gpus else 0
        self._excluded = frozenset(job.excluded)
        self._among = frozenset(job.required) if len(job.required) >= self.most_nodes else None
        self.required = job.required if len(job.required) <= self.most_nodes else []

    def suits(self, free: Capacity) -> bool:
        """Whether the node could be one of the job's."""
        job, node = self.job, free.node
        if free.cpus < max(job.cpus_per_node, 1) or free.memory_mib < job.memory_mib_per_node:
            return False
        if (job.exclusive and free.busy) or free.free_gpus(job.gpu_type) < self._least_gpus:
            return False
        if any(free.free_gpus(kind) < count for kind, count in job.mixed_gpus.items()):
            return False
        if node.foreign and job.passed_over and self.most_nodes == 1:
            return False
        if free.name in self._excluded or (self._among is not None and free.name not in self._among):
            return False
        if job.partitions and not any(name in node.partitions for name in job.partitions):
            return False
        if job.reservations and not any(name in node.reservations for name in job.reservations):
            return False
        if node.reservations and any(name in job.kept_out_of for name in node.reservations):
            return False
        return not job.features or any(set(wanted) <= set(node.features) for wanted in job.features)

    def times_on(self, free: Capacity) -> int:
        """How many such jobs the node could run with no other node's help."""
        if self.job.nodes > 1 or not self.suits(free) or any(name != free.name for name in self.required):
            return 0
        times = free.cpus // self.cpus
        if self.gpus:
            times = min(times, free.free_gpus(self.job.gpu_type) // self.gpus)
        for kind, count in self.job.mixed_gpus.items():
            times = min(times, free.free_gpus(kind) // max(count, 1))
        if self.memory_mib:
            times = min(times, free.memory_mib // self.memory_mib)
        return min(times, 1) if self.job.exclusive else times

    def choose(self, candidates: Iterable[Capacity]) -> list[Capacity] | None:
        """Nodes for one job, preferring those that come first. None if these cannot hold it."""
        if self.most_nodes == 1:
            return next(([free] for free in candidates if self.times_on(free)), None)
        suitable = [free for free in candidates if self.suits(free)]
        if not self.job.partitions:
            return self._choose_among(suitable)
        for name in self.job.partitions:
            if chosen := self._choose_among([free for free in suitable if name in free.node.partitions]):
                return chosen
        return None

    def _choose_among(self, suitable: list[Capacity]) -> list[Capacity] | None:
        required = set(self.required)
        named = [free for free in suitable if free.name in required]
        if len(named) < len(required):
            return None
        others = [free for free in suitable if free.name not in required]
        # The preferred nodes may be too small for a job that can have only so many.
        return self._gather(named, others) or self._gather(
            named, sorted(others, key=self._size, reverse=True)
        )

    def _gather(self, named: list[Capacity], others: list[Capacity]) -> list[Capacity] | None:
        chosen: list[Capacity] = []
        surplus = [-self.job.nodes, -self.gpus, -self.cpus, -self.memory_mib]
        for free in [*named, *others][: self.most_nodes]:
            chosen.append(free)
            surplus = [left + size for left, size in zip(surplus, self._size(free), strict=True)]
            if len(chosen) >= len(named) and min(surplus) >= 0:
                break
        else:
            return None
        # A later node may make an earlier one needless.
        for index in reversed(range(len(named), len(chosen))):
            without = [left - size for left, size in zip(surplus, self._size(chosen[index]), strict=True)]
            if min(without) >= 0:
                surplus = without
                del chosen[index]
        return chosen

    def _size(self, free: Capacity) -> tuple[int, int, int, int]:
        """What the node adds to the job's nodes, GPUs, CPUs and memory."""
        job = self.job
        gpus = free.free_gpus(job.gpu_type) // job.gpus_per_task * job.gpus_per_task
        return 1, gpus if job.total_gpus else job.gpus_per_node, free.cpus, free.memory_mib

    def take(self, chosen: Sequence[Capacity], times: int = 1) -> None:
        """Each node gives the least that it must, and the first ones give the rest."""
        job, count = self.job, len(chosen)
        gpus = max(self.gpus * times - count * self._least_gpus, 0)
        cpus = max(self.cpus * times - count * job.cpus_per_node, 0)
        memory = max(self.memory_mib * times - count * job.memory_mib_per_node, 0)
        for free in chosen:
            more_gpus = min(gpus, free.free_gpus(job.gpu_type) - self._least_gpus)
            more_cpus = min(cpus, free.cpus - job.cpus_per_node)
            more_memory = min(memory, free.memory_mib - job.memory_mib_per_node)
            gpus, cpus, memory = gpus - more_gpus, cpus - more_cpus, memory - more_memory
            for kind, each in job.mixed_gpus.items():
                free.take_gpus(kind, each * times)
            named = sum(job.mixed_gpus.values()) * times
            free.take_gpus(job.gpu_type, max(self._least_gpus + more_gpus - named, 0))
            free.cpus = 0 if job.exclusive else free.cpus - job.cpus_per_node - more_cpus
            free.memory_mib -= job.memory_mib_per_node + more_memory
            free.busy = True
