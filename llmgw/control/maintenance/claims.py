"""Taking a node out of service, and bringing it back."""

import time

from sqlalchemy import Connection

from llmgw.proto.maintenance import OPERATOR, drain_ref
from llmgw.proto.reports import Health
from llmgw.store import claims, events, intent_times, nodes
from llmgw.store.claims import HEALTH, Claim
from llmgw.store.operations import SYSTEM


def cordon(db: Connection, author: str, node: str, reason: str) -> None:
    """Never weakens the operator's own drain."""
    nodes.require(db, node)
    new = Claim(node=node, owner=OPERATOR, effect="cordon", reason="", author=author, since=time.time())
    claim = claims.get(db, node, OPERATOR) or new
    claims.put(db, claim.model_copy(update={"reason": reason or claim.reason}))
    events.record(db, author, f"cordoned {node}" + (f": {reason}" if reason else ""), node=node)


def uncordon(db: Connection, author: str, node: str) -> None:
    nodes.require(db, node)
    intent_times.stamp(db, drain_ref(node, OPERATOR).id, time.time())
    if claims.lift(db, node, OPERATOR):
        events.record(db, author, f"uncordoned {node}", node=node)


def follow_health(db: Connection, node: str, health: Health) -> None:
    reason, earlier = "; ".join(health.problems)[:2000], claims.get(db, node, HEALTH)
    if reason and (earlier is None or earlier.reason != reason):
        since = earlier.since if earlier else time.time()
        claims.put(
            db, Claim(node=node, owner=HEALTH, effect="cordon", reason=reason, author=SYSTEM, since=since)
        )
        events.record(db, SYSTEM, f"{node} is unhealthy: {reason}", node=node)
    elif not reason and claims.lift(db, node, HEALTH):
        events.record(db, SYSTEM, f"{node} is healthy again", node=node)
