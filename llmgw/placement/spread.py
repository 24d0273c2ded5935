"""How a model's replicas lie over racks, feeds and nodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.host import Host
from llmgw.proto.fleet import Replica, Shard


class Crowding(NamedTuple):
    """Ranks a node by how many of the model's replicas would fail with it."""

    in_rack_and_on_feed: int
    in_rack: int


class _Expendability(NamedTuple):
    """Ranks replicas whose racks and feeds are equally crowded. The highest is stopped first."""

    node_is_closed: bool
    on_node: int


class Spread:
    """Counts a model's replicas in each rack, on each feed and on each node, so that they can be kept apart."""

    def __init__(self, capacity: CapacityIndex, replicas: Iterable[Replica] = ()) -> None:
        self._capacity = capacity
        self.racks: dict[str, int] = {}
        self.feeds: dict[str, int] = {}
        self.nodes: dict[str, int] = {}
        for replica in replicas:
            self.add(replica.shards)

    def add(self, shards: Iterable[Shard], change: int = 1) -> None:
        hosts = self._capacity.hosts_of(shards)
        for rack in {host.rack for host in hosts}:
            self.racks[rack] = self.racks.get(rack, 0) + change
        # A single feed tells no two nodes apart, and counting it would outdate every rank at each step.
        if len(self._capacity.feeds) > 1:
            for feed in {feed for host in hosts for feed in host.feeds}:
                self.feeds[feed] = self.feeds.get(feed, 0) + change
        for host in hosts:
            self.nodes[host.id] = self.nodes.get(host.id, 0) + change

    def crowding(self, host: Host) -> Crowding:
        rack = self.racks.get(host.rack, 0)
        return Crowding(rack + max([self.feeds.get(feed, 0) for feed in host.feeds]), rack)

    def least_crowding(self) -> Crowding:
        """No open node's is lower."""
        rack = _least(self.racks, self._capacity.racks)
        return Crowding(rack + _least(self.feeds, self._capacity.feeds), rack)


def _least(counts: dict[str, int], every: set[str]) -> int:
    return min([counts.get(name, 0) for name in every], default=0) if len(counts) >= len(every) else 0


def most_crowded(
    capacity: CapacityIndex, candidates: list[Replica], others: Iterable[Replica]
) -> Iterator[Replica]:
    """The candidates, in the order of stopping them that keeps the rest furthest apart."""
    spread = Spread(capacity, [*candidates, *others])
    cells: dict[object, list[Replica]] = defaultdict(list)
    for replica in sorted(candidates, key=lambda replica: (replica.created_at, replica.id), reverse=True):
        host = capacity.hosts[replica.shards[0].node]
        cells[host.rack, host.feeds].append(replica)

    def on_node(replica: Replica) -> _Expendability:
        node = replica.shards[0].node
        return _Expendability(not capacity.is_open(capacity.hosts[node]), spread.nodes[node])

    while cells:
        keys = {name: spread.crowding(capacity.hosts[cell[0].shards[0].node]) for name, cell in cells.items()}
        worst = max(keys.values())
        tied = ((name, n) for name, key in keys.items() if key == worst for n in range(len(cells[name])))
        name, position = max(tied, key=lambda place: on_node(cells[place[0]][place[1]]))
        replica = cells[name].pop(position)
        if not cells[name]:
            del cells[name]
        spread.add(replica.shards, -1)
        yield replica
