"""Every domain that a shard lies in stays under its cap."""

from collections.abc import Mapping

from llmgw.placement.capacity import SLACK, CapacityIndex
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Gpus, Host
from llmgw.proto.models import Profile

_FIX = "give the profile a `power`, or set facility.estimates.gpu_power"


def check(
    capacity: CapacityIndex,
    host: Host,
    profile: Profile,
    gpus: Gpus,
    others: Mapping[str, float] | None = None,
) -> Objection | None:
    """`others` is what the replica's other shards add to each domain."""
    if not host.caps:
        return None
    return under_caps(capacity, host.caps, host.power_for(profile, gpus), others)


def under_caps(
    capacity: CapacityIndex, caps: tuple[str, ...], added: float | None, others: Mapping[str, float] | None
) -> Objection | None:
    """The first of these domains that cannot draw `added` watts more. None stands for an unknown draw."""
    for domain in caps:
        if added is None:
            return Objection("power", f"{domain} has a cap and the GPUs' draw is unknown; {_FIX}", domain)
        if blind := capacity.blind[domain]:
            return Objection(
                "power", f"{domain} has a cap and what {min(blind)} draws is unknown; {_FIX}", domain
            )
        total = capacity.draw[domain] + added + (others.get(domain, 0.0) if others else 0.0)
        if total > capacity.usable[domain] + SLACK:
            return Objection(
                "power", f"{domain} would draw {_of(total, capacity.usable[domain])}", domain, total
            )
    return None


def _of(total: float, usable: float) -> str:
    scale, unit, least = (1000, "kW", 1) if total >= 1000 else (1, "W", 0)
    # "18.0 of 18.0 kW" would not read as a reason.
    for digits in range(least, 4):
        drawn, allowed = f"{total / scale:.{digits}f}", f"{usable / scale:.{digits}f}"
        if drawn != allowed:
            break
    return f"{drawn} of {allowed} {unit}"
