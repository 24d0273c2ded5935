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


def cordon_all(db: Connection, author: str, ids: list[str], reason: str) -> None:
    """Never weakens the operator's own drain."""
    nodes.require_all(db, ids)
    now, stored, new = time.time(), claims.of_owner(db, ids, OPERATOR), []
    for id in ids:
        by, why = attributed(author, reason, stored.get(id))
        if id in stored:
            new.append(stored[id].model_copy(update={"author": by, "reason": why}))
        else:
            new.append(Claim(node=id, owner=OPERATOR, effect="cordon", reason=why, author=by, since=now))
    claims.put(db, *new)
    events.record_many(db, author, [events.Entry(f"cordoned {id}{because(reason)}", [id]) for id in ids])


def uncordon(db: Connection, author: str, node: str) -> bool:
    """False if no operator had cordoned or drained it."""
    return bool(uncordon_all(db, author, [node]))


def uncordon_all(db: Connection, author: str, ids: list[str]) -> set[str]:
    """Gives those that an operator had cordoned or drained."""
    nodes.require_all(db, ids)
    drains = {id: drain_ref(id, OPERATOR) for id in ids}
    intent_times.stamp_all(db, [drain.id for drain in drains.values()], time.time())
    lifted = claims.lift_all(db, ids, OPERATOR)
    running = operations.running_among(db, [drains[id].id for id in lifted])
    signals.send_all(db, [drain for drain in drains.values() if drain.id in running], "cancel", author)
    events.record_many(db, author, [events.Entry(f"uncordoned {id}", [id]) for id in ids if id in lifted])
    return lifted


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
