"""What each domain draws."""

from llmgw.placement.capacity import CapacityIndex
from llmgw.proto.fleet import Fleet
from llmgw.proto.insight import DomainDraw
from llmgw.proto.names import LOCATIONS


def draws(fleet: Fleet) -> list[DomainDraw]:
    """Every domain that has a node, a budget or a hold, from the site down. Base power counts as declared."""
    capacity = CapacityIndex(fleet)
    found = []
    for domain in sorted({*capacity.members, *capacity.usable, *fleet.holds}, key=in_order):
        hosts = capacity.members[domain]
        measured = [host.node.measured_power for host in hosts if host.node.measured_power is not None]
        found.append(
            DomainDraw(
                domain=domain,
                nodes=[host.id for host in hosts],
                declared=sum((host.base or 0) + host.declared for host in hosts),
                derived=sum(host.at_full_limits if host.node.lent else host.derived for host in hosts),
                measured=sum(measured) if measured else None,
                draw=sum(host.draw for host in hosts),
                cap=fleet.facility.budgets.get(domain),
                usable=capacity.usable.get(domain),
                unknown=[
                    host.id
                    for host in hosts
                    if host.node.measured_power is None and (host.base is None or host.unrated)
                ],
            )
        )
    return found


def in_order(domain: str) -> tuple[int, str]:
    return LOCATIONS.index(domain.partition(":")[0]), domain
