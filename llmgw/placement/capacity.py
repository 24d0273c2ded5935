"""Every node with its reservations, each capped domain's draw, and an index of the nodes that are open."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from heapq import merge
from itertools import count

from llmgw.placement.host import Emptiness, Host
from llmgw.proto.fleet import Fleet, Replica, Shard
from llmgw.proto.models import Profile

SLACK = 1e-6
"""Watts. Sums of floats must not turn down a shard that fills a domain exactly."""


class CapacityIndex:
    """Answers what is free on each node and under each cap, and lists the open nodes, fullest first."""

    def __init__(self, fleet: Fleet) -> None:
        facility = fleet.facility
        by_class = {name.lower(): watts for name, watts in facility.estimates.gpu_power.items()}
        estimates = facility.estimates.model_copy(update={"gpu_power": by_class})
        on_node: dict[str, dict[str, Replica]] = defaultdict(dict)
        for replica in fleet.replicas:
            for shard in replica.shards:
                on_node[shard.node][replica.id] = replica
        self._on_node = on_node
        in_order = sorted(fleet.nodes, key=lambda node: node.id)
        self.hosts = {node.id: Host(node, estimates, on_node[node.id].values()) for node in in_order}
        self.usable = {domain: cap * (1 - facility.margin) for domain, cap in facility.budgets.items()}
        self.draw = dict.fromkeys(self.usable, 0.0)
        self.blind: dict[str, set[str]] = {domain: set() for domain in self.usable}
        """For each capped domain, the nodes whose draw is unknown."""
        self.members: dict[str, list[Host]] = defaultdict(list)
        self.cells: dict[tuple[str, tuple[str, ...]], list[Host]] = defaultdict(list)
        """Open nodes that share a rack and feeds."""
        for host in self.hosts.values():
            self._locate(host, fleet.holds)
        for domain in self.usable:
            self._sum_up(domain)
        # Ties go round the cells, so that a search for an unused rack ends after a few nodes.
        turns = sorted((turn, host.id) for cell in self.cells.values() for turn, host in enumerate(cell))
        self.open = [self.hosts[id] for _, id in turns]
        for position, host in enumerate(self.open):
            host.position = position
        self.racks = {rack for rack, _ in self.cells}
        self.feeds = {feed for _, feeds in self.cells for feed in feeds}
        self._index: dict[frozenset[str], list[Emptiness]] = defaultdict(list)
        self._indexed: dict[Host, Emptiness | None] = dict.fromkeys(self.open)
        self._changed = set(self.open)
        self._sharing: set[Host] = set()
        self._refused: dict[str, set[Host]] = defaultdict(set)
        self._serial = count()

    def _locate(self, host: Host, holds: frozenset[str]) -> None:
        node = host.node
        for domain in host.domains:
            self.members[domain].append(host)
            if domain in holds and not host.held:
                host.held = domain
        host.caps = tuple([domain for domain in reversed(host.domains) if domain in self.usable])
        if node.serve and not (host.held or node.claims or node.silent or node.lent):
            self.cells[host.rack, host.feeds].append(host)

    def _sum_up(self, domain: str) -> None:
        hosts, draw = self.members.get(domain, ()), 0.0
        for host in hosts:
            draw += host.draw
        self.draw[domain], self.blind[domain] = draw, {host.id for host in hosts if host.blind}

    def _account(self, host: Host, before: float) -> None:
        if host.caps:
            change, blind = host.draw - before, host.blind
            for domain in host.caps:
                self.draw[domain] += change
                if blind:
                    self.blind[domain].add(host.id)
                else:
                    self.blind[domain].discard(host.id)

    def take(self, replica: Replica) -> None:
        for shard in replica.shards:
            if host := self.hosts.get(shard.node):
                before = host.draw
                host.add(replica, shard.gpus)
                self._account(host, before)
                self._changed.add(host)

    def release(self, replica: Replica) -> None:
        self._refused.clear()
        for host in self.hosts_of(replica.shards):
            before = host.draw
            host.remove(replica.id)
            self._account(host, before)
            self._changed.add(host)

    def reserve(self, profile: Profile, shards: tuple[Shard, ...]) -> Replica:
        """Takes room for a replica that does not exist, to see what else would then fit."""
        replica = Replica(f" reserved {next(self._serial)}", "", 0, profile, shards, "pending")
        self.take(replica)
        return replica

    @contextmanager
    def without(self, replicas: Iterable[Replica]) -> Iterator[None]:
        gone = list(replicas)
        for replica in gone:
            self.release(replica)
        try:
            yield
        finally:
            for replica in gone:
                self.take(replica)

    def hosts_of(self, shards: Iterable[Shard]) -> list[Host]:
        return [self.hosts[shard.node] for shard in shards if shard.node in self.hosts]

    def affected_by(self, replica: Replica) -> set[Host]:
        """The nodes that would gain room if it stopped: its own, and those under the same caps."""
        hosts = self.hosts_of(replica.shards)
        return {*hosts, *(other for host in hosts for cap in host.caps for other in self.members[cap])}

    def is_open(self, host: Host) -> bool:
        return host in self._indexed

    def over_cap(self, host: Host) -> bool:
        return any(self.draw[domain] > self.usable[domain] + SLACK for domain in host.caps)

    def _refresh(self) -> None:
        for host in self._changed:
            if host in self._indexed:
                keys = self._index[frozenset(host.classes)]
                if old := self._indexed[host]:
                    del keys[bisect_left(keys, old)]
                key = self._indexed[host] = host.emptiness
                insort(keys, key)
                if host.sharers or len(host.clear) < len(host.limits):
                    self._sharing.add(host)
                else:
                    self._sharing.discard(host)
        self._changed.clear()

    def refused(self, profile: Profile) -> set[Host]:
        """Where searches note the nodes that a shape does not fit. It cannot until something is released."""
        return self._refused[repr(profile)]

    def sharing(self) -> set[Host]:
        """Open nodes with a GPU that is taken in part, by a share or by another process."""
        self._refresh()
        return self._sharing

    def fullest_first(self, profile: Profile) -> Iterator[Emptiness]:
        """Open nodes that have enough whole GPUs, as they are now."""
        self._refresh()
        wanted = profile.gpu_class.lower() if profile.gpu_class and profile.gpu_count else None
        lists = [keys for classes, keys in self._index.items() if wanted is None or wanted in classes]
        return iter(merge(*(keys[bisect_left(keys, (profile.gpu_count,)) :] for keys in lists)))
