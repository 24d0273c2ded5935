"""A capacity index that serves one plan after another, while the nodes stay the same."""

from collections.abc import Iterable

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.host import Host
from llmgw.proto.fleet import Fleet, Replica


class KeptCapacity(CapacityIndex):
    """Follows the replicas that come and go by working out only their nodes again.

    The replicas of the fleet that it is made from are there for good.
    """

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._others: dict[str, Replica] = {}
        self._touched: set[Host] = set()

    def take(self, replica: Replica) -> None:
        super().take(replica)
        self._touched.update(self.hosts_of(replica.shards))

    def release(self, replica: Replica) -> None:
        super().release(replica)
        self._touched.update(self.hosts_of(replica.shards))

    def with_others(self, replicas: Iterable[Replica]) -> CapacityIndex:
        """Makes it equal to a new index that also has these replicas, whatever the last plan did with it."""
        before, self._others = self._others, {replica.id: replica for replica in replicas}
        for id, replica in before.items():
            if self._others.get(id) is not replica:
                for host in self.hosts_of(replica.shards):
                    self._on_node[host.id].pop(id, None)
                    self._touched.add(host)
        for id, replica in self._others.items():
            if before.get(id) is not replica:
                for host in self.hosts_of(replica.shards):
                    self._on_node[host.id][id] = replica
                    self._touched.add(host)
        for host in self._touched:
            host.load(self._on_node[host.id].values())
        for domain in {domain for host in self._touched for domain in host.caps}:
            self._sum_up(domain)
        self._changed |= self._touched
        self._touched.clear()
        self._refused.clear()
        return self
