"""Taking a node out of service, and bringing it back."""

import time

from sqlalchemy import Connection

from llmgw.control.events import because
from llmgw.proto.maintenance import OPERATOR, drain_ref
from llmgw.proto.reports import Health
from llmgw.store import claims, events, intent_times, nodes, operations, signals
from llmgw.store.claims import HEALTH, Claim
from llmgw.store.holds import Hold
from llmgw.store.operations import SYSTEM


def attributed(author: str, reason: str, earlier: Claim | Hold | None) -> tuple[str, str]:
    """The author and the reason. A command that gives no reason keeps the earlier one, under its own author's name."""
    if not reason and earlier and earlier.reason:
        return earlier.author, earlier.reason
    return author, reason


def cordon(db: Connection, author: str, node: str, reason: str) -> None:
    """Never weakens the operator's own drain."""
    nodes.require(db, node)
    new = Claim(node=node, owner=OPERATOR, effect="cordon", reason="", author=author, since=time.time())
    claim = claims.get(db, node, OPERATOR) or new
    by, why = attributed(author, reason, claim)
    claims.put(db, claim.model_copy(update={"author": by, "reason": why}))
    events.record(db, author, f"cordoned {node}{because(reason)}", node=node)


def uncordon(db: Connection, author: str, node: str) -> bool:
    """False if no operator had cordoned or drained it."""
    nodes.require(db, node)
    drain = drain_ref(node, OPERATOR)
    intent_times.stamp(db, drain.id, time.time())
    if not claims.lift(db, node, OPERATOR):
        return False
    if (operation := operations.get(db, drain.id)) and operation.state == "running":
        signals.send(db, drain, "cancel", author)
    events.record(db, author, f"uncordoned {node}", node=node)
    return True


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
