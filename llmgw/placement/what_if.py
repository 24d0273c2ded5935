"""Questions put to a fleet file."""

from collections.abc import Sequence
from dataclasses import replace

from llmgw.proto.facility import check_domain, domains_of
from llmgw.proto.fleet import Claim, Fleet, Node
from llmgw.util.errors import BadInput, did_you_mean


def _domains(fleet: Fleet) -> set[str]:
    return {domain for node in fleet.nodes for domain in domains_of(node.labels)}


def emptied(fleet: Fleet, nodes: Sequence[str], domains: Sequence[str], grace_ends: float | None) -> Fleet:
    """With these nodes draining, and these domains held and draining. With no grace, nothing is stopped."""
    try:
        held = {check_domain(domain) for domain in domains}
    except ValueError as error:
        raise BadInput(str(error)) from None
    ids = {node.id for node in fleet.nodes}
    known = _domains(fleet)
    if (id := min(set(nodes) - ids, default=None)) is not None:
        raise BadInput(f"the file has no node {id!r}{did_you_mean(id, ids)}")
    if domain := min(held - known, default=None):
        raise BadInput(f"no node of the file is in {domain}{did_you_mean(domain, known)}")

    def claimed(node: Node) -> Node:
        owners = [f"hold:{domain}" for domain in domains_of(node.labels) if domain in held]
        if node.id in nodes:
            owners.append("operator")
        return replace(node, claims=node.claims + tuple(Claim(each, "drain", grace_ends) for each in owners))

    return replace(fleet, nodes=tuple(map(claimed, fleet.nodes)), holds=fleet.holds | held)


def unmatched(fleet: Fleet) -> list[str]:
    """A warning for each budget or hold that covers no node: a misspelt cap would otherwise pass for a kept one."""
    known = _domains(fleet)
    return [
        f"{domain} has a {what} but no nodes{did_you_mean(domain, known)}"
        for what, domains in (("budget", fleet.facility.budgets), ("hold", fleet.holds))
        for domain in sorted(domains)
        if domain not in known
    ]
