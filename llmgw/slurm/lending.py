"""What stands in the way of lending nodes."""

from collections import Counter
from collections.abc import Iterable, Mapping

from llmgw.proto.fleet import Claim, Fleet
from llmgw.proto.insight import DomainDraw
from llmgw.proto.maintenance import HOLD, OPERATOR
from llmgw.proto.turns import OWNERS as TURN_OWNERS
from llmgw.util.readable import format_power


def claim_in_the_way(claims: Iterable[Claim]) -> str | None:
    """An operator's cordon is about replicas alone, so it is not one."""
    for claim in claims:
        if claim.owner.startswith(HOLD):
            return f"{claim.owner.removeprefix(HOLD)} is held"
        if claim.owner == OPERATOR and claim.effect == "drain":
            return "an operator has drained it"
        if claim.owner in TURN_OWNERS:
            return f"it is out for a {claim.owner}"
        if claim.owner == "health":
            return "it is unhealthy"
    return None


def cap_in_the_way(draws: Iterable[DomainDraw], nodes: Iterable[str]) -> str | None:
    """`draws` are of the fleet with the nodes lent."""
    lent = set(nodes)
    for draw in draws:
        if draw.usable is not None and lent.intersection(draw.nodes):
            if unknown := sorted(lent.intersection(draw.unknown)):
                return f"{draw.domain} has a cap, and {unknown[0]}'s full draw is unknown; set facility.estimates"
            if draw.draw > draw.usable:
                return f"{draw.domain} would draw {format_power(draw.draw)} of {format_power(draw.usable)}"
    return None


def running(fleet: Fleet) -> Counter[str]:
    return Counter(r.model for r in fleet.replicas if r.phase not in ("stopping", "failed") and r.answers)


def model_in_the_way(fleet: Fleet, before: Mapping[str, int], after: Mapping[str, int]) -> str | None:
    for model in fleet.models:
        if after[model.name] < min(model.keep_serving, before[model.name]):
            left = f"{after[model.name]} of the {model.keep_serving} replicas"
            return f"{model.name} would have {left} that it must keep serving; use --force"
    return None


def last_replica_in_the_way(before: Mapping[str, int], after: Mapping[str, int]) -> str | None:
    for model in sorted(before):
        if not after[model]:
            return f"{model} would lose its last replica; set the schedule with --force to allow that"
    return None
