"""A plan in progress."""

from collections.abc import Callable, Container
from functools import cached_property
from itertools import islice
from math import inf

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.model_replicas import ModelReplicas
from llmgw.placement.preemption import Eviction, Preemption
from llmgw.placement.scorers import failures
from llmgw.placement.search import places
from llmgw.placement.spread import Spread
from llmgw.placement.teams import Shards
from llmgw.proto.fleet import Cause, Fallback, Fleet, Replica, Start, Stop
from llmgw.proto.models import Profile

Indexes = Callable[[bool], CapacityIndex]
"""Gives an index of the fleet as it is: one for `capacity`, and with True another for `later`."""


class PlanInProgress:
    """Collects the starts and stops of one plan, and keeps track of the capacity that they leave.

    `capacity` holds every reservation, and only what fits there is started. `later` lacks those that are stopping.
    A replica that fits only there is promised its place in both, so that nobody after it takes it.
    """

    def __init__(self, fleet: Fleet, now: float, indexes: Indexes | None = None) -> None:
        self.fleet, self.now = fleet, now
        self._index: Indexes = indexes or (lambda _: CapacityIndex(fleet))
        self.capacity = self._index(False)
        self.by_model = {
            m.name: ModelReplicas(m, now) for m in sorted(fleet.models, key=lambda model: model.name)
        }
        self.starts: list[Start] = []
        self.stops: list[Stop] = []
        self.silent = {node.id for node in fleet.nodes if node.silent}
        self.split = len(self.silent) > max(1, len(fleet.nodes) / 5)
        """So many nodes are silent that the network is likelier at fault than they are."""
        self.booked: list[Replica] = []
        self.preempts_below = -inf
        """The highest priority for which victims have been looked for."""
        self._freed: dict[str, Replica] = {}
        self._lowest = min((model.priority for model in fleet.models), default=0)

    @cached_property
    def later(self) -> CapacityIndex:
        capacity = self._index(True)
        for replica in self._freed.values():
            capacity.release(replica)
        for replica in self.booked:
            capacity.take(replica)
        return capacity

    @cached_property
    def unanswering(self) -> list[Replica]:
        """Also those that are stopping, which a silent node does not confirm."""
        return [replica for replica in self.fleet.replicas if not replica.answers]

    def can_free(self, replica: Replica) -> bool:
        """A silent node confirms no stop, so nothing may count on what it holds."""
        return replica.answers and not any(shard.node in self.silent for shard in replica.shards)

    def expect_gone(self, replica: Replica) -> None:
        if self.can_free(replica) and replica.id not in self._freed:
            self._freed[replica.id] = replica
            if "later" in self.__dict__:
                self.later.release(replica)

    def wind_down(self, replica: Replica) -> None:
        self.expect_gone(replica)
        if replica.model in self.by_model and self.can_free(replica):
            self.by_model[replica.model].winding_down = True

    def stop(self, replica: Replica, reason: str, cause: Cause = "unwanted") -> None:
        self.stops.append(Stop(replica.id, reason, cause))
        self.wind_down(replica)
        if replicas := self.by_model.get(replica.model):
            replicas.drop(replica)

    def book(
        self, replicas: ModelReplicas, version: int, profile: Profile, shards: Shards, *, start: bool
    ) -> None:
        name = replicas.model.name
        replica = Replica(f" planned {len(self.booked)}", name, version, profile, shards, "pending")
        self.booked.append(replica)
        self.capacity.take(replica)
        if "later" in self.__dict__:
            self.later.take(replica)
        replicas.loading.append(replica)
        if start:
            self.starts.append(Start(name, version, profile, shards))
        else:
            replicas.waiting.append(replica)

    def place(self, replicas: ModelReplicas, version: Fallback, count: int = 1) -> int:
        """Starts up to `count` replicas, or promises them room that is being vacated. Returns how many."""
        placed = 0
        for start in (True, False) if self._freed else (True,):
            if placed >= count:
                break
            capacity = self.capacity if start else self.later
            spread = Spread(capacity, replicas.staying(version.version))
            failed = failures.by_node(version.failures)
            found = places(capacity, version.profiles, spread, failed, have_weights=version.have_weights)
            for profile, shards in islice(found, count - placed):
                self.book(replicas, version.version, profile, shards, start=start)
                spread.add(shards)
                placed += 1
        return placed

    def preemption(
        self, replicas: ModelReplicas, version: Fallback, spared: Container[str] = ()
    ) -> Preemption | None:
        self.preempts_below = max(self.preempts_below, replicas.model.priority)
        if replicas.model.priority == self._lowest:
            return None
        planned = {replica.id for replica in self.booked}
        priorities = {
            replica.id: other.model.priority
            for other in self.by_model.values()
            if other.model.priority < replicas.model.priority
            for replica in other.serving + other.loading
            if self.can_free(replica) and replica.id not in planned and replica.id not in spared
        }
        if not priorities:
            return None
        spread = Spread(self.later, replicas.staying(version.version))
        return Preemption(self.later, priorities, spread, failures.by_node(version.failures))

    def evict(self, replicas: ModelReplicas, version: Fallback, eviction: Eviction) -> None:
        for victim in eviction.victims:
            self.stop(victim, f"preempted by {replicas.model.name}", "preempted")
        self.book(replicas, version.version, eviction.profile, eviction.shards, start=False)

    def preempt(self, replicas: ModelReplicas, version: Fallback, count: int = 1) -> int:
        placed = 0
        if count <= 0 or not (preemption := self.preemption(replicas, version)):
            return 0
        while placed < count and (eviction := preemption.find(version.profiles)):
            self.evict(replicas, version, eviction)
            preemption.spread.add(eviction.shards)
            placed += 1
        return placed
