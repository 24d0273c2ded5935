"""Problems of drains, holds and power."""

from collections import defaultdict
from collections.abc import Iterator
from shlex import quote
from typing import NamedTuple

from llmgw.control.attention.gpus import sick_replicas
from llmgw.control.attention.problem import Problem, Remedy
from llmgw.control.attention.snapshot import Snapshot
from llmgw.control.maintenance import drains
from llmgw.control.models.model_status import replica_state, serving
from llmgw.proto import slurm
from llmgw.proto.maintenance import HOLD, DomainView
from llmgw.proto.turns import OWNERS as TURN_OWNERS
from llmgw.store.claims import Claim
from llmgw.store.replicas import Replica
from llmgw.util.readable import count, few, format_moment, format_power


class _Countdown(NamedTuple):
    """When a drain stops a replica, unless another has taken its place by then."""

    at: float
    claim: Claim


def _countdown(seen: Snapshot, replica: Replica) -> _Countdown | None:
    """From the claims as well as the plan, since the planner may not have seen the drain yet."""
    found = []
    for claim in (claim for node in replica.nodes for claim in seen.claims.get(node, ())):
        if claim.effect != "drain":
            continue
        if claim.deadline:
            found.append(_Countdown(claim.deadline, claim))
        if claim.grace_ends and _grace_may_stop(seen, replica, claim):
            found.append(_Countdown(claim.grace_ends, claim))
    return min(found, key=lambda each: each.at, default=None)


def _grace_may_stop(seen: Snapshot, replica: Replica, claim: Claim) -> bool:
    if claim.keeps == "all":
        return False
    if replica.leaving is not None:
        return replica.stops_at is not None and replica.stops_at != claim.deadline
    return claim.keeps == "none" or (claim.keeps == "keep_serving" and not seen.keep_serving[replica.model])


def _cause(claim: Claim) -> tuple[str, Remedy | None]:
    """The claim in words, and the action that ends it."""
    if claim.owner == slurm.OWNER:
        return f"the lend of {claim.node}", Remedy("reclaim", {"nodes": claim.node})
    if claim.owner.startswith(HOLD):
        domain = claim.owner.removeprefix(HOLD)
        return f"the hold on {domain}", Remedy("release", {"domain": domain})
    if claim.owner in TURN_OWNERS:
        return f"the {claim.owner} of {claim.node}", None
    return f"the drain of {claim.node}", Remedy("uncordon", {"nodes": claim.node})


def last_replicas(seen: Snapshot) -> Iterator[Problem]:
    for model in seen.models:
        own = seen.replicas[model.name]
        up = serving(own)
        countdowns = [found for replica in up if (found := _countdown(seen, replica))]
        if not up or len(countdowns) < len(up) or not model.replicas or model.state == "deleting":
            continue
        last = max(countdowns, key=lambda each: each.at)
        cause, remedy = _cause(last.claim)
        detail = f"{cause} stops it at {format_moment(last.at)}"
        coming = [each for each in own if replica_state(each) in ("pending", "starting", "restarting")]
        successor = next((each for each in coming if not _countdown(seen, each)), None)
        if successor:
            detail += f", even if {successor.id} is still loading then"
        first = f"wait for {successor.id}" if successor else "make room for it"
        yield Problem(
            kind="last_replica",
            severity="warning" if successor else "critical",
            about="model",
            names=[model.name],
            title="loses its last replica",
            detail=detail,
            advice=f"{first}, or end that with {drains.how_to_end(last.claim.node, last.claim.owner)}",
            remedy=remedy,
        )


def blocked_drains(seen: Snapshot) -> Iterator[Problem]:
    by_model, sick = defaultdict(list), sick_replicas(seen)
    for replica in seen.blocked:
        drained = any(
            claim.effect == "drain" for node in replica.nodes for claim in seen.claims.get(node, ())
        )
        if drained or replica.id not in sick:
            by_model[replica.model].append(replica)
    for model, blocked in by_model.items():
        nodes = few(sorted({node for replica in blocked for node in replica.nodes}), 3)
        mark = blocked[0].mark
        yield Problem(
            kind="drain_blocked",
            severity="warning",
            about="model",
            names=[model],
            title=f"holds up {mark.operation}" if mark else "holds up a drain",
            detail=f"{count(len(blocked), 'replica')} cannot leave {nodes}: {blocked[0].leaving}",
            advice=f"make room, or run `llmgw ctl cancel {quote(mark.operation)}`"
            if mark
            else drains.UNBLOCK,
        )


def holds(seen: Snapshot) -> Iterator[Problem]:
    for each in seen.domains:
        release = f"`llmgw ctl facility release {quote(each.domain)}`"
        if each.hold and each.hold.state == "draining":
            since = format_moment(each.hold.since)
            due = each.booking.at if each.booking and each.booking.phase == "held" else None
            late = f"it was to be empty by {format_moment(due)}; " if due and due <= seen.now else ""
            yield Problem(
                kind="hold_draining",
                severity="critical" if late else "warning",
                about="domain",
                names=[each.domain],
                title="draining",
                detail=f"{late}held by {each.hold.author} since {since}; not yet safe to power off",
                advice=f"wait, or end the hold with {release}",
                remedy=Remedy("release", {"domain": each.domain}),
            )
        elif each.hold and each.hold.state == "relabelled":
            yield Problem(
                kind="hold_relabelled",
                severity="warning",
                about="domain",
                names=[each.domain],
                title="relabelled",
                detail=f"do not power it off: {few(seen.relabelled[each.domain])} left it by a change of "
                "labels, and may be serving there",
                advice=f"restore the labels with `llmgw ctl label`, or if they are right, {release}",
                remedy=Remedy("release", {"domain": each.domain}),
            )


def locations(seen: Snapshot) -> Iterator[Problem]:
    for clash in seen.clashes:
        yield Problem(
            kind="location_clash",
            severity="warning",
            about="domain",
            names=[clash.domain],
            title="is in two places",
            detail=clash.what,
            advice=clash.advice,
        )


def is_over(domain: DomainView) -> bool:
    """Whether it draws more than its cap less the margin."""
    return domain.usable is not None and round(domain.draw - domain.usable, 3) > 0


def power(seen: Snapshot) -> Iterator[Problem]:
    for each in seen.domains:
        if is_over(each) and each.usable is not None and each.cap is not None:
            yield Problem(
                kind="over_power",
                severity="critical" if each.draw > each.cap else "warning",
                about="domain",
                names=[each.domain],
                title="over power",
                detail=f"counts {format_power(each.draw)}; {format_power(each.usable)} of its "
                f"{format_power(each.cap)} cap is usable",
                advice="drain one of its nodes, or lower a model's replicas",
                remedy=None if each.hold else Remedy("hold", {"domain": each.domain}),
            )
