"""Which more nodes Slurm's waiting jobs could use."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from llmgw.proto.slurm_queue import Queue, Waiting
from llmgw.slurm.fitting import Capacity, Request


@dataclass(frozen=True)
class Match:
    """The nodes that one waiting job needs, beyond those that Slurm has."""

    nodes: tuple[str, ...]
    job: Waiting


class _Kind:
    """The jobs of one `Waiting` that have no place yet."""

    def __init__(self, job: Waiting) -> None:
        self.job = job
        self.left = job.count
        self.wants_gpus = job.gpus > 0
        self.requests = [Request(part) for part in (job, *job.parts)]
        self.spans_nodes = bool(job.parts) or self.requests[0].most_nodes > 1

    def choose(self, candidates: Iterable[Capacity]) -> list[list[Capacity]] | None:
        """Nodes for each component of one job, or None unless all have theirs."""
        if len(self.requests) == 1:
            chosen = self.requests[0].choose(candidates)
            return [chosen] if chosen else None
        left = list(candidates)
        found: dict[Request, list[Capacity]] = {}
        # The component with most GPUs has the fewest nodes to choose from.
        for request in sorted(self.requests, key=lambda request: -request.gpus):
            if not (chosen := request.choose(left)):
                return None
            found[request] = chosen
            taken = {free.name for free in chosen}
            left = [free for free in left if free.name not in taken]
        return [found[request] for request in self.requests]

    def place_one(self, candidates: Iterable[Capacity]) -> bool:
        if not self.left or not (found := self.choose(candidates)):
            return False
        for request, chosen in zip(self.requests, found, strict=True):
            request.take(chosen)
        self.left -= 1
        return True

    def fill(self, nodes: Iterable[Capacity]) -> None:
        """Places as many as fit on single nodes."""
        if self.job.parts:
            return
        request = self.requests[0]
        for free in nodes:
            if not self.left:
                return
            if times := min(request.times_on(free), self.left):
                request.take([free], times)
                self.left -= times

    def could_use(self, free: Capacity) -> bool:
        return any(request.suits(free) for request in self.requests)


class Demand:
    """The waiting jobs that are left once Slurm has filled the nodes that it has, or is about to have.

    The site's own nodes count as Slurm's. A node that the queue does not describe fits no job.
    """

    def __init__(self, queue: Queue, lent: Collection[str]) -> None:
        self._nodes = {} if queue.error else queue.nodes
        self._lent = set(lent)
        self._gpus_of_jobs: dict[str, int] = {}
        for job in queue.running:
            for name in job.nodes:
                share = math.ceil(job.gpus / len(job.nodes))
                self._gpus_of_jobs[name] = self._gpus_of_jobs.get(name, 0) + share
        self._capacities: dict[str, Capacity] = {}
        self._kinds = [] if queue.error else [_Kind(job) for job in queue.waiting]
        self._offered: set[str] = set()
        self._unmatched: set[_Kind] = set()
        """Those that `_offered` could not help, so that no part of it can."""
        self._open: list[Capacity] = []
        opened = self._usable(
            name for name, node in self._nodes.items() if node.foreign or name in self._lent
        )
        # Busy nodes first, so that a small job does not keep a whole node from coming back.
        self._open_up(sorted(opened, key=lambda free: (not free.node.foreign, not free.busy, free.name)))

    def matches(self, offered: Sequence[str]) -> Iterator[Match]:
        """For each kind of job in Slurm's order, what one more such job needs. Earlier nodes are preferred.

        The matches are alternatives, and may name the same nodes. Ask again after `give`.
        """
        if not self._offered.issuperset(offered):
            self._unmatched.clear()
        self._offered = set(offered)
        for kind in self._kinds:
            if not kind.left or kind in self._unmatched:
                continue
            more = (
                free
                for free in self._usable(name for name in dict.fromkeys(offered) if name not in self._lent)
                if not free.node.foreign and (kind.wants_gpus or not any(free.node.gpus.values()))
            )
            found = kind.choose(chain(self._open, more) if kind.spans_nodes else more) or []
            chosen = [free for part in found for free in part if not free.node.foreign]
            if names := tuple(free.name for free in chosen if free.name not in self._lent):
                yield Match(names, kind.job)
            else:
                self._unmatched.add(kind)

    def give(self, match: Match) -> None:
        """The match's nodes now count as lent. Its job takes its place, and others take what is left."""
        if not self._offered.issuperset(match.nodes):
            self._unmatched.clear()
        new = list(self._usable(name for name in match.nodes if name not in self._lent))
        self._lent.update(match.nodes)
        for kind in self._kinds:
            if kind.job is match.job:
                kind.place_one([*self._open, *new] if kind.spans_nodes else new)
                break
        self._open_up(new)

    def used(self) -> set[str]:
        """The lent nodes on which a job runs, or on which a waiting one has its place."""
        busy = {name for name, free in self._capacities.items() if free.busy}
        return self._lent & (busy | self._gpus_of_jobs.keys())

    def _usable(self, names: Iterable[str]) -> Iterator[Capacity]:
        for name in names:
            if name not in self._capacities:
                if not (node := self._nodes.get(name)) or not node.usable:
                    continue
                self._capacities[name] = Capacity.of(name, node, self._gpus_of_jobs.get(name))
            yield self._capacities[name]

    def _open_up(self, new: list[Capacity]) -> None:
        """Places jobs in Slurm's order. Those that are left did not fit before, so each needs a new node."""
        self._open = [free for free in (*self._open, *new) if free.cpus > 0]
        with_gpus = new
        for kind in self._kinds:
            if not new:
                return
            needs_gpus = kind.wants_gpus and not kind.job.parts
            before = kind.left
            kind.fill(with_gpus if needs_gpus else new)
            if kind.spans_nodes and kind.left and any(map(kind.could_use, with_gpus if needs_gpus else new)):
                candidates = self._open
                while kind.place_one(candidates := [free for free in candidates if kind.could_use(free)]):
                    pass
            if kind.left != before or with_gpus is new:
                new = [free for free in new if free.cpus > 0]
                with_gpus = [free for free in new if free.free_gpus(None)]
