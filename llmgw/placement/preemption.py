"""The fewest replicas to stop so that one of a higher priority fits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from math import comb
from typing import NamedTuple

from llmgw.placement import teams
from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filters import fit, fixed_objection, gpus, memory
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Host
from llmgw.placement.search import Search
from llmgw.placement.spread import Crowding, Spread
from llmgw.placement.teams import Shards
from llmgw.proto.fleet import Replica, Shard
from llmgw.proto.models import Profile

MOST_TRIALS = 300
"""Sets of victims tried one by one. Beyond it the choice is greedy, and still spares whoever can be spared."""


class Eviction(NamedTuple):
    """A place for a replica, and who must be stopped to free it."""

    victims: list[Replica]
    profile: Profile
    shards: Shards


class _Worth(NamedTuple):
    """Ranks the replicas that may be stopped. The lowest is missed least."""

    priority: int
    serves: bool
    gpus: int
    age: float
    id: str


class _Cost(NamedTuple):
    """Ranks sets of victims. The lowest does least harm."""

    victims: int
    highest_priority: int
    serving: int


class _HostRank(NamedTuple):
    """Ranks the nodes on which room could be made. The lowest is tried first."""

    cost: _Cost
    failures: int
    crowding: Crowding
    replicas_on_node: int
    position: int


def _smallest(
    pool: Sequence[Replica], known: list[Replica], enough: Callable[[Sequence[Replica]], bool]
) -> list[Replica]:
    """Improves on a set that is `known` to be enough. The pool has those that are missed least first."""
    for victim in reversed(known):
        if enough(fewer := [each for each in known if each is not victim]):
            known = fewer
    trials = 0
    for size in range(1, len(known) + 1):
        if (trials := trials + comb(len(pool), size)) > MOST_TRIALS:
            break
        # In this order, no set comes before one whose highest priority is lower.
        for chosen in reversed(list(combinations(pool[::-1], size))):
            if enough(chosen):
                return list(chosen)
    return known


class Preemption:
    """Chooses whom to stop for a replica, among those in `priorities`. It leaves the capacity as it found it."""

    def __init__(
        self,
        capacity: CapacityIndex,
        priorities: Mapping[str, int],
        spread: Spread,
        failed: Mapping[str, int],
    ) -> None:
        self._capacity, self._priorities, self.spread, self._failed = capacity, priorities, spread, failed
        self._alike: dict[object, list[int] | None] = {}

    def find(self, profiles: Iterable[Profile]) -> Eviction | None:
        found = [eviction for profile in profiles if (eviction := self._for(profile))]
        return min(found, key=lambda eviction: len(eviction.victims), default=None)

    def _worth(self, replica: Replica) -> _Worth:
        priority, size = self._priorities[replica.id], replica.profile.gpu_count * len(replica.shards)
        return _Worth(priority, replica.phase == "serving", size, -replica.created_at, replica.id)

    def _cost(self, victims: Sequence[Replica]) -> _Cost:
        highest = max((self._priorities[victim.id] for victim in victims), default=0)
        return _Cost(len(victims), highest, sum(victim.phase == "serving" for victim in victims))

    def _rank(self, host: Host, victims: Sequence[Replica]) -> _HostRank:
        failures, here = self._failed.get(host.id, 0), self.spread.nodes.get(host.id, 0)
        return _HostRank(self._cost(victims), failures, self.spread.crowding(host), here, host.position)

    def _pool(self, hosts: Iterable[Host]) -> list[Replica]:
        found = {id: load[0] for host in hosts for id, load in host.loads.items() if id in self._priorities}
        return sorted(found.values(), key=self._worth)

    def _for(self, profile: Profile) -> Eviction | None:
        capacity = self._capacity
        hosts = [
            host
            for host in capacity.open
            if not fixed_objection(host, profile) and not capacity.over_cap(host)
        ]
        ranked = {}
        for host in hosts:
            for name in gpus.classes(host, profile):
                if (victims := self._on_node(host, profile, name)) is not None:
                    ranked[host, name] = self._rank(host, victims)
        groups: dict[object, tuple[str, list[Host]]] = {}
        for host, name in sorted(ranked, key=ranked.__getitem__):
            joined = [team for team in teams.teams_of(host, profile) if team.gpu_class == name]
            for group in joined if profile.nodes > 1 else [(host, name)]:
                groups.setdefault(group, (name, []))[1].append(host)
        best = None
        for name, members in groups.values():
            if best and ranked[members[0], name].cost >= self._cost(best.victims):
                break
            found = self._clear(profile, name, members) if len(members) >= profile.nodes else None
            if found and (best is None or self._cost(found.victims) < self._cost(best.victims)):
                best = found
        return best and self._refine(best, hosts)

    def _on_node(self, host: Host, profile: Profile, name: str) -> list[Replica] | None:
        """Who must go for the node to have the GPUs and the memory. Equal nodes share the answer."""
        pool = self._pool([host])
        held = tuple((host.loads[r.id][1], r.profile.gpu_memory, r.profile.memory) for r in pool)
        used = frozenset(host.whole.items()), frozenset(host.shared.items()), host.memory_used
        shape = id(profile), name, host.node.gpus, host.node.memory, used, held

        def enough(victims: Sequence[Replica]) -> bool:
            with self._capacity.without(victims):
                chosen = gpus.choose(host, profile, name)
                return chosen is not None and not memory.check(host, profile, chosen)

        if shape not in self._alike:
            # The small are spared first, since a few large victims free more than many small ones.
            by_size = sorted(pool, key=lambda r: (-r.profile.gpu_count, -(r.profile.memory or 0)))
            if enough([]):
                self._alike[shape] = []
            elif enough(pool):
                self._alike[shape] = [pool.index(victim) for victim in _smallest(pool, by_size, enough)]
            else:
                self._alike[shape] = None
        positions = self._alike[shape]
        return None if positions is None else [pool[position] for position in positions]

    def _clear(self, profile: Profile, name: str, hosts: list[Host]) -> Eviction | None:
        capacity = self._capacity
        victims: list[Replica] = []
        taken: list[Replica] = []
        for host in hosts:
            gone = self._on_node(host, profile, name) or []
            for victim in gone:
                capacity.release(victim)
            while isinstance(chosen := fit(capacity, host, profile, name), Objection):
                if not chosen.domain or not (largest := self._largest_draw_in(chosen.domain)):
                    break
                capacity.release(largest)
                gone.append(largest)
            if isinstance(chosen, Objection):
                for victim in gone:
                    capacity.take(victim)
                continue
            victims += gone
            taken.append(capacity.reserve(profile, (Shard(host.id, chosen),)))
            if len(taken) == profile.nodes:
                break
        for each in taken:
            capacity.release(each)
        for victim in victims:
            capacity.take(victim)
        shards = tuple(each.shards[0] for each in taken)
        return Eviction(victims, profile, shards) if len(taken) == profile.nodes else None

    def _largest_draw_in(self, domain: str) -> Replica | None:
        hosts = self._capacity.members[domain]
        watts: dict[str, float] = {}
        for host in hosts:
            for id, (replica, indexes) in host.loads.items():
                power = replica.profile.power
                drawn = sum(host.limit(index) or 0.0 for index in indexes) if power is None else power
                watts[id] = watts.get(id, 0.0) + drawn
        return max((r for r in self._pool(hosts) if watts[r.id]), key=lambda r: watts[r.id], default=None)

    def _refine(self, found: Eviction, hosts: list[Host]) -> Eviction:
        """One victim may serve twice: on two nodes, or for GPUs and for power."""
        capacity, profile = self._capacity, found.profile
        if len(found.victims) < 2:
            return found
        pool = self._pool(capacity.hosts.values())
        if len(pool) > MOST_TRIALS:
            hosts = capacity.hosts_of(found.shards)

        def place(victims: Sequence[Replica]) -> Shards | None:
            with capacity.without(victims):
                return next(iter(Search(capacity, profile, self.spread, self._failed, hosts)), None)

        victims = _smallest(pool, found.victims, lambda chosen: place(chosen) is not None)
        shards = place(victims) if len(victims) < len(found.victims) else None
        return Eviction(victims, profile, shards) if shards else found
