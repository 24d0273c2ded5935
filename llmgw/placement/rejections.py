"""Which rule turns down how many nodes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from llmgw.placement import teams
from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filters import fabric, fit, keep_within
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Host
from llmgw.placement.search import Search
from llmgw.placement.spread import Spread
from llmgw.proto.fleet import Fleet, Rejection
from llmgw.proto.insight import Reason
from llmgw.proto.models import Profile
from llmgw.util.readable import count

_DOMAINS_NAMED = 3


def verdicts(
    capacity: CapacityIndex, profile: Profile, hosts: Iterable[Host]
) -> dict[Host, Objection | None]:
    """For each node by itself."""
    fits = ((host, fit(capacity, host, profile)) for host in hosts)
    return {host: found if isinstance(found, Objection) else None for host, found in fits}


def _as_teams(capacity: CapacityIndex, profile: Profile, able: list[Host]) -> list[Objection]:
    """An objection for each node that fits, but in no whole replica."""
    if len(able) < profile.nodes:
        detail = f"{profile.nodes} nodes are needed, and only {len(able)} can take a shard"
        return [Objection("nodes", detail) for _ in able]
    anywhere = teams.by_team(able, profile.model_copy(update={"keep_within": None}))
    linked = {host for hosts in anywhere.values() if len(hosts) >= profile.nodes for host in hosts}
    rule = keep_within if profile.keep_within else fabric
    against = {host: (rule if host in linked else fabric).too_few(profile) for host in able}
    for team, hosts in teams.by_team(able, profile).items():
        found = teams.thriftiest(capacity, profile, team, hosts)
        for host in hosts:
            if isinstance(found, Objection):
                if host in against:
                    against[host] = found
            elif found:
                against.pop(host, None)
    return list(against.values())


def tally(
    capacity: CapacityIndex, profile: Profile, singly: Mapping[Host, Objection | None]
) -> list[Rejection]:
    objections = [objection for objection in singly.values() if objection]
    if profile.nodes > 1:
        objections += _as_teams(capacity, profile, [host for host, against in singly.items() if not against])
    groups = defaultdict(list)
    for each in objections:
        groups[each.rule, each.domain or "", "" if each.watts else each.detail].append(each)
    found = []
    for _, group in sorted(groups.items()):
        least = min(group, key=lambda each: each.watts or 0.0)
        found.append(Rejection(least.rule, len(group), least.detail, least.domain))
    return sorted(found, key=lambda rejection: -rejection.count)


def numbered(by_profile: Sequence[Sequence[Rejection]]) -> tuple[Rejection, ...]:
    if len(by_profile) == 1:
        return tuple(by_profile[0])
    return tuple(
        replace(each, detail=f"profile {number}: {each.detail}")
        for number, found in enumerate(by_profile, 1)
        for each in found
    )


class Survey:
    """Finds why profiles fit nowhere. The capacity must not change meanwhile, since equal profiles share the work."""

    def __init__(self, capacity: CapacityIndex, fleet: Fleet | None = None) -> None:
        self._capacity, self._fleet = capacity, fleet
        self._known: dict[str, list[Rejection]] = {}

    def of(self, profiles: Iterable[Profile]) -> tuple[Rejection, ...]:
        return numbered([self._of(profile) for profile in profiles])

    def given(self, profile: Profile, singly: Mapping[Host, Objection | None]) -> list[Rejection]:
        """For a caller that has each node's verdict, and may change the capacity between calls."""
        found = tally(self._capacity, profile, singly)
        return self._underlying(profile, {each.rule for each in found}) or found

    def _of(self, profile: Profile) -> list[Rejection]:
        capacity, shape = self._capacity, repr(profile)
        if shape not in self._known:
            self._known[shape] = self.given(profile, verdicts(capacity, profile, capacity.hosts.values()))
        return self._known[shape]

    @cached_property
    def _empty(self) -> CapacityIndex | None:
        if self._fleet is None:
            return None
        nodes = tuple(replace(node, measured_power=None) for node in self._fleet.nodes)
        return CapacityIndex(replace(self._fleet, nodes=nodes, replicas=()))

    def _underlying(self, profile: Profile, rules: set[str]) -> list[Rejection] | None:
        """Smaller replicas fill the nodes that one cannot use. "No free GPUs" would then hide the real cause."""
        if rules.isdisjoint(("gpus", "gpu_memory", "memory")) or (empty := self._empty) is None:
            return None
        if any(Search(empty, profile, Spread(empty), {})):
            return None
        found = tally(empty, profile, verdicts(empty, profile, empty.hosts.values()))
        return None if rules.issuperset(each.rule for each in found) else found


def as_reasons(rejections: Iterable[Rejection]) -> list[Reason]:
    return [Reason(rule=r.rule, domain=r.domain, count=r.count, detail=r.detail) for r in rejections]


def in_words(rejections: Iterable[Rejection | Reason]) -> str:
    """One line, also where a hundred racks are full."""
    parts = []
    named: dict[str, int] = defaultdict(int)
    rest: dict[str, int] = defaultdict(int)
    for each in rejections:
        if each.domain is not None:
            named[each.rule] += 1
        if each.domain and named[each.rule] > _DOMAINS_NAMED:
            rest[each.rule] += each.count
        else:
            parts.append(f"{count(each.count, 'node')}: {each.detail}")
    parts += [f"{count(nodes, 'node')} in other domains: {rule}" for rule, nodes in rest.items()]
    return "; ".join(parts) or "the cluster has no nodes yet"
