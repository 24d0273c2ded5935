"""How many more replicas of one model the planner would place, and what then stops it.

Replicas that take one node each compete only for their node, as long as no power cap is reached. The order in which
the planner takes the nodes then changes nothing, and one node can be filled for all that are like it. Otherwise
each replica is placed, or on a large fleet they are counted.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.counting import Counting, is_limited, takes_room
from llmgw.placement.filters import fit, fixed_objection
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Host
from llmgw.placement.rejections import Survey, numbered, verdicts
from llmgw.placement.search import places
from llmgw.placement.spread import Spread
from llmgw.proto.fleet import Fleet, Rejection, Replica
from llmgw.proto.models import MAX_REPLICAS, Profile

LARGE = 2_000
"""Nodes times models. Up to here, placing every replica takes about a second at most."""


class Room(NamedTuple):
    """How many more replicas fit, and why no more."""

    more: int | None
    """None if there is no end to them."""
    limits: tuple[Rejection, ...] = ()


class _Filled(NamedTuple):
    """What one node takes of a model."""

    shards: int
    watts: float
    objections: list[Objection | None]
    """To one more of each profile."""


def _memory_that_counts(host: Host, profiles: Sequence[Profile]) -> int | None:
    """What is free, or None if the GPUs run out first in any case."""
    if host.node.memory is None:
        return None
    free = host.node.memory - host.memory_used
    if all(profile.gpu_count and profile.gpu_memory is None for profile in profiles):
        most = max(profile.memory or 0 for profile in profiles) * host.emptiness.free_gpus
        return None if free >= most else free
    return free


class Filling:
    """Fills the capacity with one model after another, and leaves it as it found it."""

    def __init__(self, capacity: CapacityIndex, fleet: Fleet) -> None:
        self._capacity, self._survey = capacity, Survey(capacity, fleet)
        self._known: dict[str, Room | None] = {}
        self._is_large = len(fleet.nodes) * len(fleet.models) > LARGE
        alike = defaultdict(list)
        for host in capacity.hosts.values():
            alike[host.gpu_state].append(host)
        self._alike = list(alike.values())

    def of(self, profiles: Sequence[Profile], running: list[Replica]) -> Room:
        if (shape := repr(profiles)) not in self._known:
            kinds = self._kinds(profiles)
            room = self._node_by_node(profiles, kinds)
            if room is None and self._is_large:
                room = self._counted(profiles, kinds)
            self._known[shape] = room
        return self._known[shape] or self._replica_by_replica(profiles, running)

    def _kinds(self, profiles: Sequence[Profile]) -> list[list[Host]]:
        """Groups the nodes that would take the same shards, but for their caps."""
        kinds = defaultdict(list)
        for number, hosts in enumerate(self._alike):
            for host in hosts:
                objections = [fixed_objection(host, profile) for profile in profiles]
                kinds[number, _memory_that_counts(host, profiles), *objections].append(host)
        return list(kinds.values())

    def _counted(self, profiles: Sequence[Profile], kinds: list[list[Host]]) -> Room:
        counting = Counting(self._capacity, kinds)
        if (more := counting.fill(profiles)) is None:
            return Room(None)
        return Room(more, numbered([self._survey.given(each, counting.verdicts(each)) for each in profiles]))

    def _replica_by_replica(self, profiles: Sequence[Profile], running: list[Replica]) -> Room:
        capacity, spread = self._capacity, Spread(self._capacity, running)
        added: list[Replica] = []
        for profile, shards in places(capacity, profiles, spread, {}):
            if not is_limited(capacity.hosts_of(shards), profile) or len(added) == MAX_REPLICAS:
                room = Room(None)
                break
            added.append(capacity.reserve(profile, shards))
            spread.add(shards)
        else:
            hosts = list(capacity.hosts.values())
            limits = [self._survey.given(each, verdicts(capacity, each, hosts)) for each in profiles]
            room = Room(len(added), numbered(limits))
        for replica in added:
            capacity.release(replica)
        return room

    def _node_by_node(self, profiles: Sequence[Profile], kinds: list[list[Host]]) -> Room | None:
        """None where the order of the nodes may matter."""
        if not profiles or any(profile.nodes > 1 for profile in profiles):
            return None
        filled: dict[Host, _Filled] = {}
        for hosts in kinds:
            if (found := self._fill(hosts[0], profiles)) is None:
                return None
            filled.update(dict.fromkeys(hosts, found))
        if any(self._may_stop(domain, filled) for domain in self._capacity.usable):
            return None
        if (more := sum(each.shards for each in filled.values())) > MAX_REPLICAS:
            return Room(None)
        limits = [
            self._survey.given(profile, {host: each.objections[n] for host, each in filled.items()})
            for n, profile in enumerate(profiles)
        ]
        return Room(more, numbered(limits))

    def _fill(self, host: Host, profiles: Sequence[Profile]) -> _Filled | None:
        """None if only a cap could end it."""
        trial, shards = host.without_caps(), 0
        for profile in profiles:
            while not isinstance(gpus := fit(self._capacity, trial, profile), Objection):
                if not takes_room(host, profile) or shards > MAX_REPLICAS:
                    return None
                trial.add(Replica(f" trial {shards}", "", 0, profile, ()), gpus)
                shards += 1
        objections = [verdicts(self._capacity, profile, [trial])[trial] for profile in profiles]
        return _Filled(shards, trial.draw - host.draw, objections)

    def _may_stop(self, domain: str, filled: dict[Host, _Filled]) -> bool:
        """Whether the domain's cap could turn one of these shards down."""
        capacity = self._capacity
        takers = [host for host in capacity.members.get(domain, ()) if filled[host].shards]
        if not takers:
            return False
        if capacity.blind[domain] or any(None in host.limits.values() for host in takers):
            return True
        return capacity.draw[domain] + sum(filled[host].watts for host in takers) > capacity.usable[domain]
