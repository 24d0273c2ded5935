"""Draining one node, and saying how far a drain has got."""

import time

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.events import because, terms
from llmgw.control.jobs import jobs_in_the_way
from llmgw.control.maintenance import facility
from llmgw.control.maintenance.claims import attributed
from llmgw.proto import slurm
from llmgw.proto.maintenance import (
    CONFIRM_EMPTY,
    HOLD,
    OPERATOR,
    DrainEnd,
    DrainOutcome,
    DrainRequest,
    DrainStatus,
    Moving,
    drain_ref,
)
from llmgw.proto.turns import OWNERS as TURN_OWNERS
from llmgw.proto.turns import turn_ref
from llmgw.store import claims, events, holds, intent_times, nodes, operations, replicas
from llmgw.store.claims import Claim
from llmgw.store.replicas import Replica
from llmgw.util.readable import count, format_moment

MOST_LISTED = 8
UNBLOCK = (
    "make room, mend the replacement (`llmgw ctl models` shows its failure), or repeat the command: "
    "--grace stops what has nowhere to go, down to keep_serving, and --deadline stops everything"
)


def drain(db: Connection, config: ServerConfig, author: str, node: str, request: DrainRequest) -> Moving:
    return drain_all(db, config, author, [node], request)[0]


def drain_all(
    db: Connection, config: ServerConfig, author: str, ids: list[str], request: DrainRequest
) -> list[Moving]:
    nodes.require_all(db, ids)
    now, earlier = time.time(), claims.of_owner(db, ids, OPERATOR)
    new = [_claim(config, author, id, request, earlier.get(id), now) for id in ids]
    claims.put(db, *new)
    drains = {id: drain_ref(id, OPERATOR).id for id in ids}
    intent_times.stamp_all(db, drains.values(), now)
    given = terms(grace=request.grace, deadline=request.deadline) + because(request.reason)
    events.record_many(db, author, [events.Entry(f"draining {id}{given}", [id]) for id in ids])
    return [
        Moving(
            operation=drains[c.node], nodes=[c.node], grace_ends=c.grace_ends, deadline=c.deadline, moves=[]
        )
        for c in new
    ]


def _claim(
    config: ServerConfig, author: str, node: str, request: DrainRequest, earlier: Claim | None, now: float
) -> Claim:
    """Asking again keeps the first drain's times, but for those that are given."""
    under_way = earlier if earlier and earlier.effect == "drain" else None
    grace_ends = under_way.grace_ends if under_way else now + config.drain_grace
    deadline = under_way.deadline if under_way else None
    by, why = attributed(author, request.reason, earlier)
    return Claim(
        node=node,
        owner=OPERATOR,
        effect="drain",
        reason=why,
        author=by,
        since=under_way.since if under_way else now,
        grace_ends=grace_ends if request.grace is None else now + request.grace,
        deadline=deadline if request.deadline is None else now + request.deadline,
        keeps=facility.keeps(config, request.grace, under_way.keeps if under_way else None),
    )


def _waits_for(replica: Replica, node: nodes.Node) -> str:
    if replica.phase in replicas.ACTIVE:
        when = f" (stopped at {format_moment(replica.stops_at)})" if replica.stops_at else ""
        verb = " keeps serving" if replica.blocked else ""
        return f"{replica.id}{verb}: {replica.leaving or 'to be moved'}{when}"
    if node.presence == "here":
        return f"{replica.id}: finishing its requests"
    way_out = f", or for `llmgw node remove {node.id}`" if node.presence == "lost" else ""
    return f"{replica.id}: waiting for {node.id}, which is {node.presence}, to confirm the stop{way_out}"


def how_to_end(node: str, owner: str) -> str:
    if owner == slurm.OWNER:
        return f"`llmgw ctl slurm reclaim {node}`"
    if owner.startswith(HOLD):
        return f"`llmgw ctl facility release {owner.removeprefix(HOLD)}`"
    if owner in TURN_OWNERS:
        return f"`llmgw ctl cancel {turn_ref(node, owner).id}` (once that has failed, `llmgw ctl uncordon {node}`)"
    return f"`llmgw ctl uncordon {node}`"


def status(db: Connection, id: str, owner: str, generation: int) -> DrainStatus:
    claim, node = claims.get(db, id, owner), nodes.get(db, id)
    if node is None:
        return DrainStatus(generation=generation, words=f"{id} was removed", ended=True)
    if claim and claim.effect != "drain" and owner == slurm.OWNER:
        return DrainStatus(generation=generation, words=f"no engine is left on {id}", ended=True)
    if claim is None and owner.startswith(HOLD):
        domain = owner.removeprefix(HOLD)
        if not holds.get(db, domain) and not facility.cut_short(db, domain):
            return DrainStatus(generation=generation, words=f"{domain} is released", ended=True)
    if claim is None and owner in TURN_OWNERS:
        return DrainStatus(generation=generation, words=f"the {owner} of {id} has ended", ended=True)
    if claim is None or claim.effect != "drain":
        words = f"the drain of {id} was called off"
        return DrainStatus(generation=generation, words=words, ended=True, failed=True, cancelled=True)

    now, left = time.time(), _what_is_left(db, node, owner)
    # A lend goes on to the handover, in which the node checks its GPUs before it admits a job.
    to_confirm = not left and owner != slurm.OWNER
    return DrainStatus(
        generation=generation,
        words=left or f"{id} is drained",
        ended=not left,
        to_confirm=to_confirm,
        unconfirmed=_cannot_confirm(node) if to_confirm else "",
        past_deadline=claim.deadline is not None and claim.deadline <= now,
        due=min(
            (moment for moment in (claim.grace_ends, claim.deadline) if moment and moment > now), default=None
        ),
        facts={
            "Asked by": claim.author,
            "Reason": claim.reason,
            "Deadline": format_moment(claim.deadline) if claim.deadline else "",
            "To end it": how_to_end(id, owner),
        },
    )


def _what_is_left(db: Connection, node: nodes.Node, owner: str) -> str:
    left = replicas.on_node(db, node.id)
    if not left:
        jobs = None if owner == slurm.OWNER else jobs_in_the_way(db, node.id)
        return f"{node.id}: {jobs}" if jobs else ""
    lines = [f"{count(len(left), 'replica')} left on {node.id}"]
    lines += [_waits_for(replica, node) for replica in left[:MOST_LISTED]]
    if any(replica.blocked for replica in left):
        lines.append(f"the drain waits; {UNBLOCK}")
    return "\n".join(lines)


def _cannot_confirm(node: nodes.Node) -> str:
    if node.presence != "here":
        return f"it is {node.presence}"
    if CONFIRM_EMPTY.name not in node.machine.features:
        return "its agent is too old"
    return ""


def finish(db: Connection, outcome: DrainOutcome) -> bool:
    return operations.finish(db, outcome, DrainEnd(unconfirmed=outcome.unconfirmed))
