"""Counts the replicas that fit under power caps or across nodes, without ranking the nodes for each one.

The nodes take shards in turn, much as the planner spreads them. The count is the planner's wherever the order makes
no difference: all shards draw the same, the capped domains nest, and a node has room for one shard of a replica that
spans nodes. Elsewhere it is close.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cache, partial
from math import inf

from llmgw.placement.capacity import SLACK, CapacityIndex
from llmgw.placement.filters import fit, keep_within, power
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Host
from llmgw.proto.fleet import Replica
from llmgw.proto.models import MAX_REPLICAS, Profile


def _takes_gpus(profile: Profile) -> bool:
    return bool(profile.gpu_count and profile.gpu_memory != 0)


def takes_room(host: Host, profile: Profile) -> bool:
    """Whether the node would run out of room for such shards."""
    return _takes_gpus(profile) or bool(profile.memory and host.node.memory is not None)


def is_limited(hosts: Iterable[Host], profile: Profile) -> bool:
    """Whether a replica on these nodes uses up anything."""
    return any(takes_room(host, profile) or (profile.power and host.caps) for host in hosts)


class _Trial:
    """A node without its caps, after some shards. It stands for all that were like it and have taken the same."""

    def __init__(self, host: Host, watts: float | None = 0.0) -> None:
        self.host = host
        self.watts = watts
        """What its last shard added."""
        self._next: dict[tuple[int, str | None], _Trial | Objection] = {}

    def after(self, capacity: CapacityIndex, profile: Profile, gpu_class: str | None) -> "_Trial | Objection":
        """With one more shard."""
        if (found := self._next.get((id(profile), gpu_class))) is None:
            if isinstance(gpus := fit(capacity, self.host, profile, gpu_class), Objection):
                found = gpus
            else:
                found = _Trial(self.host.without_caps(), self.host.power_for(profile, gpus))
                found.host.add(Replica(f" trial {len(self.host.loads)}", "", 0, profile, ()), gpus)
            self._next[id(profile), gpu_class] = found
        return found


class Counting:
    """Counts for one model. `kinds` groups the nodes that would take the same of its shards, but for their caps."""

    def __init__(self, capacity: CapacityIndex, kinds: Iterable[list[Host]]) -> None:
        self._capacity = capacity
        self._trials: dict[Host, _Trial] = {}
        self._classes: set[str] = set()
        self._mixed = False
        for hosts in kinds:
            self._trials.update(dict.fromkeys(hosts, _Trial(hosts[0].without_caps())))
            self._classes.update(hosts[0].classes)
            self._mixed |= len(hosts[0].classes) > 1
        self._room = {
            domain: -inf if capacity.blind[domain] else usable - capacity.draw[domain] + SLACK
            for domain, usable in capacity.usable.items()
        }
        self._added = dict.fromkeys(self._room, 0.0)

    def fill(self, profiles: Sequence[Profile]) -> int | None:
        """How many replicas fit, or None if there is no end to them."""
        count = 0
        for profile in profiles:
            on_gpus = _takes_gpus(profile)
            teams = deque((name, deque(hosts)) for name, hosts in self._teams(profile))
            while teams:
                name, waiting = team = teams.popleft()
                if hosts := self._take_replica(profile, name, waiting):
                    count += 1
                    if count > MAX_REPLICAS or not (on_gpus or is_limited(hosts, profile)):
                        return None
                    waiting.extend(hosts)
                    teams.append(team)
        return count

    def _teams(self, profile: Profile) -> list[tuple[str | None, list[Host]]]:
        """The nodes among which a replica can be placed, each with a class of GPU or with None for any."""
        hosts, classes = self._capacity.open, sorted(self._classes) if profile.gpu_count else [""]
        if profile.nodes == 1:
            # A cap that stops a node's first class may still let another through.
            return [(None, hosts), *((name, hosts) for name in classes if self._mixed)]
        linked = defaultdict(list)
        for host in hosts:
            for domain in keep_within.domains(host, profile):
                for fabric in host.node.fabrics:
                    linked[fabric, domain].append(host)
        return [(name, linked[each]) for each in sorted(linked) for name in classes]

    def _take_replica(self, profile: Profile, gpu_class: str | None, waiting: deque[Host]) -> list[Host]:
        """Takes nodes off the queue until enough fit. Those that are passed over can take no more."""
        taken: dict[Host, _Trial] = {}
        while waiting and len(taken) < profile.nodes:
            host = waiting.popleft()
            trial = self._trials[host].after(self._capacity, profile, gpu_class)
            if isinstance(trial, _Trial) and self._draw(host, trial.watts):
                taken[host] = trial
        if len(taken) == profile.nodes:
            self._trials.update(taken)
            return list(taken)
        for host, trial in taken.items():
            for domain in host.caps:
                self._added[domain] -= trial.watts or 0.0
        return []

    def _draw(self, host: Host, watts: float | None) -> bool:
        """Adds to the draw of the node's domains, if their caps allow."""
        if watts is None:
            return not host.caps
        for domain in host.caps:
            if self._added[domain] + watts > self._room[domain]:
                return False
        for domain in host.caps:
            self._added[domain] += watts
        return True

    def verdicts(self, profile: Profile) -> dict[Host, Objection | None]:
        """On one more shard, after `fill`. None for a node that lacks only others to make up a replica."""
        under_caps = cache(partial(power.under_caps, self._capacity, others=self._added))
        found: dict[Host, Objection | None] = {}
        for host, trial in self._trials.items():
            after = trial.after(self._capacity, profile, None)
            found[host] = under_caps(host.caps, after.watts) if isinstance(after, _Trial) else after
        if profile.nodes > 1 and self._room:
            for name, hosts in self._teams(profile):
                trials = {
                    host: after
                    for host in hosts
                    if found[host] is None
                    and isinstance(after := self._trials[host].after(self._capacity, profile, name), _Trial)
                }
                if len(trials) >= profile.nodes:
                    found.update(dict.fromkeys(trials, self._against_replica(profile, trials)))
        return found

    def _against_replica(self, profile: Profile, trials: dict[Host, _Trial]) -> Objection | None:
        """The cap that the thriftiest of these nodes would break together."""
        hosts = sorted(trials, key=lambda host: (trials[host].watts or 0.0, len(host.caps)))[: profile.nodes]
        added = {domain: self._added[domain] for host in hosts for domain in host.caps}
        for host in hosts:
            for domain in host.caps:
                added[domain] += trials[host].watts or 0.0
        return power.under_caps(self._capacity, tuple(added), 0.0, added)
