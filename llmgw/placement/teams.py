"""Choosing the nodes of a replica that spans several."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filters import fit, gpus, keep_within, power
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Gpus, Host
from llmgw.proto.fleet import Shard
from llmgw.proto.models import Profile

Shards = tuple[Shard, ...]


class Team(NamedTuple):
    """Groups the nodes that could run one replica together, by what they must have in common."""

    fabric: str
    domain: str
    gpu_class: str


def teams_of(host: Host, profile: Profile) -> list[Team]:
    return [
        Team(fabric, domain, name)
        for fabric in sorted(host.node.fabrics)
        for domain in keep_within.domains(host, profile)
        for name in gpus.classes(host, profile)
    ]


def by_team(hosts: Iterable[Host], profile: Profile) -> dict[Team, list[Host]]:
    teams = defaultdict(list)
    for host in hosts:
        for team in teams_of(host, profile):
            teams[team].append(host)
    return teams


def _add(added: dict[str, float], host: Host, profile: Profile, chosen: Gpus) -> None:
    for domain in host.caps:
        added[domain] = added.get(domain, 0.0) + (host.power_for(profile, chosen) or 0.0)


def gather(capacity: CapacityIndex, profile: Profile, team: Team, hosts: Iterable[Host]) -> Shards | None:
    """The first of these nodes that fit together."""
    shards: list[Shard] = []
    added: dict[str, float] = {}
    for host in hosts:
        chosen = fit(capacity, host, profile, team.gpu_class)
        if not isinstance(chosen, Objection) and not power.check(capacity, host, profile, chosen, added):
            _add(added, host, profile, chosen)
            shards.append(Shard(host.id, chosen))
            if len(shards) == profile.nodes:
                return tuple(shards)
    return None


def thriftiest(
    capacity: CapacityIndex, profile: Profile, team: Team, hosts: Iterable[Host]
) -> Shards | Objection | None:
    """The nodes that strain the caps least, or the cap that even they break. None if too few fit singly."""
    fits = {host: fit(capacity, host, profile, team.gpu_class) for host in hosts}
    able = {host: chosen for host, chosen in fits.items() if not isinstance(chosen, Objection)}
    if len(able) < profile.nodes:
        return None

    def watts(host: Host) -> float:
        return host.power_for(profile, able[host]) or 0.0

    for key in (lambda host: (len(host.caps), watts(host))), (lambda host: (watts(host), len(host.caps))):
        order = sorted(able, key=key)
        if shards := gather(capacity, profile, team, order):
            return shards
    # Each shard is judged with all the others in place, so that the figure is that of the whole replica.
    first = order[: profile.nodes]
    for host in first:
        added: dict[str, float] = {}
        for other in first:
            if other is not host:
                _add(added, other, profile, able[other])
        if objection := power.check(capacity, host, profile, able[host], added):
            return objection
    return None
