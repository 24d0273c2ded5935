"""Draining one node, and saying how far a drain has got."""

import time

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.events import terms
from llmgw.control.maintenance import facility
from llmgw.control.slurm.handover import jobs_in_the_way
from llmgw.proto import slurm
from llmgw.proto.maintenance import HOLD, OPERATOR, DrainRequest, Moving, Standing, drain_ref
from llmgw.store import claims, events, holds, intent_times, nodes, replicas
from llmgw.store.claims import Claim
from llmgw.store.replicas import Replica
from llmgw.util.readable import format_moment

MOST_LISTED = 8
UNBLOCK = (
    "make room, mend the replacement (`llmgw ctl models` shows its failure), or repeat the command: "
    "--grace stops what has nowhere to go, down to keep_serving, and --deadline stops everything"
)


def drain(db: Connection, config: ServerConfig, author: str, node: str, request: DrainRequest) -> Moving:
    """Asking again keeps the first drain's times, but for those that are given."""
    nodes.require(db, node)
    now, earlier = time.time(), claims.get(db, node, OPERATOR)
    under_way = earlier if earlier and earlier.effect == "drain" else None
    grace_ends = under_way.grace_ends if under_way else now + config.drain_grace
    deadline = under_way.deadline if under_way else None
    claim = Claim(
        node=node,
        owner=OPERATOR,
        effect="drain",
        reason=request.reason or (earlier.reason if earlier else ""),
        author=author,
        since=under_way.since if under_way else now,
        grace_ends=grace_ends if request.grace is None else now + request.grace,
        deadline=deadline if request.deadline is None else now + request.deadline,
        keeps=facility.keeps(config, request.grace, under_way.keeps if under_way else None),
    )
    claims.put(db, claim)
    intent_times.stamp(db, drain_ref(node, OPERATOR).id, now)
    what = f"draining {node}{terms(grace=request.grace, deadline=request.deadline)}"
    events.record(db, author, what + (f": {request.reason}" if request.reason else ""), node=node)
    operation = drain_ref(node, OPERATOR).id
    return Moving(
        operation=operation, nodes=[node], grace_ends=claim.grace_ends, deadline=claim.deadline, moves=[]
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


def standing(db: Connection, id: str, owner: str, generation: int) -> Standing:
    claim, node = claims.get(db, id, owner), nodes.get(db, id)
    if node is None:
        return Standing(generation=generation, words=f"{id} was removed", ended=True)
    if claim and claim.effect != "drain" and owner == slurm.OWNER:
        return Standing(generation=generation, words=f"no engine is left on {id}", ended=True)
    if claim is None and owner.startswith(HOLD):
        # A hold can be seen empty, and released, before the drains of its nodes have looked again.
        domain = owner.removeprefix(HOLD)
        if not holds.get(db, domain) and not facility.cut_short(db, domain):
            return Standing(generation=generation, words=f"{domain} is released", ended=True)
    if claim is None or claim.effect != "drain":
        return Standing(
            generation=generation, words=f"the drain of {id} was called off", ended=True, failed=True
        )
    left = replicas.on_node(db, id)
    jobs = None if owner == slurm.OWNER else jobs_in_the_way(db, id)
    if not left and not jobs:
        return Standing(generation=generation, words=f"{id} is drained", ended=True)
    lines = [f"{len(left)} replica{'s' * (len(left) > 1)} left on {id}" if left else f"{id}: {jobs}"]
    lines += [_waits_for(replica, node) for replica in left[:MOST_LISTED]]
    if any(replica.blocked for replica in left):
        lines.append(f"the drain waits; {UNBLOCK}")
    coming = [moment for moment in (claim.grace_ends, claim.deadline) if moment and moment > time.time()]
    return Standing(generation=generation, words="\n".join(lines), due=min(coming, default=None))
