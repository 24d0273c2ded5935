"""A plan in the making.

It keeps two rooms. `room` holds every reservation, and only what fits there is started. `later` lacks those that
are stopping. A replica that fits only there is promised its place in both, so that nobody after it takes it.
"""

from collections.abc import Container
from functools import cached_property
from itertools import islice

from llmgw.placement.preemption import Eviction, Preemption
from llmgw.placement.room import Room
from llmgw.placement.roster import Roster
from llmgw.placement.scorers import failures
from llmgw.placement.scorers.spread import Spread
from llmgw.placement.search import places
from llmgw.placement.teams import Shards
from llmgw.proto.fleet import Cause, Fallback, Fleet, Replica, Start, Stop
from llmgw.proto.models import Profile


class Draft:
    def __init__(self, fleet: Fleet, now: float) -> None:
        self.fleet, self.now = fleet, now
        self.room = Room(fleet)
        self.rosters = {m.name: Roster(m, now) for m in sorted(fleet.models, key=lambda model: model.name)}
        self.starts: list[Start] = []
        self.stops: list[Stop] = []
        self.silent = {node.id for node in fleet.nodes if node.silent}
        self.split = len(self.silent) > max(1, len(fleet.nodes) / 5)
        """So many nodes are silent that the network is likelier at fault than they are."""
        self.booked: list[Replica] = []
        self._freed: dict[str, Replica] = {}
        self._lowest = min((model.priority for model in fleet.models), default=0)

    @cached_property
    def later(self) -> Room:
        room = Room(self.fleet)
        for replica in self._freed.values():
            room.release(replica)
        for replica in self.booked:
            room.take(replica)
        return room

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
        if replica.model in self.rosters and self.can_free(replica):
            self.rosters[replica.model].winding_down = True

    def stop(self, replica: Replica, reason: str, cause: Cause = "unwanted") -> None:
        self.stops.append(Stop(replica.id, reason, cause))
        self.wind_down(replica)
        if roster := self.rosters.get(replica.model):
            roster.drop(replica)

    def book(self, roster: Roster, version: int, profile: Profile, shards: Shards, *, start: bool) -> None:
        name = roster.model.name
        replica = Replica(f" planned {len(self.booked)}", name, version, profile, shards, "pending")
        self.booked.append(replica)
        self.room.take(replica)
        if "later" in self.__dict__:
            self.later.take(replica)
        roster.loading.append(replica)
        if start:
            self.starts.append(Start(name, version, profile, shards))
        else:
            roster.waiting.append(replica)

    def place(self, roster: Roster, version: Fallback, count: int = 1) -> int:
        """Starts up to `count` replicas, or promises them room that is being vacated. Returns how many."""
        placed = 0
        for start in (True, False) if self._freed else (True,):
            if placed >= count:
                break
            room = self.room if start else self.later
            spread = Spread(room, roster.staying(version.version))
            found = places(room, version.profiles, spread, failures.by_node(version.failures))
            for profile, shards in islice(found, count - placed):
                self.book(roster, version.version, profile, shards, start=start)
                spread.add(shards)
                placed += 1
        return placed

    def preemption(self, roster: Roster, version: Fallback, spared: Container[str] = ()) -> Preemption | None:
        if roster.model.priority == self._lowest:
            return None
        planned = {replica.id for replica in self.booked}
        priorities = {
            replica.id: other.model.priority
            for other in self.rosters.values()
            if other.model.priority < roster.model.priority
            for replica in other.serving + other.loading
            if self.can_free(replica) and replica.id not in planned and replica.id not in spared
        }
        if not priorities:
            return None
        spread = Spread(self.later, roster.staying(version.version))
        return Preemption(self.later, priorities, spread, failures.by_node(version.failures))

    def evict(self, roster: Roster, version: Fallback, eviction: Eviction) -> None:
        for victim in eviction.victims:
            self.stop(victim, f"preempted by {roster.model.name}", "preempted")
        self.book(roster, version.version, eviction.profile, eviction.shards, start=False)

    def preempt(self, roster: Roster, version: Fallback, count: int = 1) -> int:
        placed = 0
        if count <= 0 or not (preemption := self.preemption(roster, version)):
            return 0
        while placed < count and (eviction := preemption.find(version.profiles)):
            self.evict(roster, version, eviction)
            preemption.spread.add(eviction.shards)
            placed += 1
        return placed
