"""Why nodes are out of service. Each owner has at most one claim on a node, and lifts only its own."""

from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from sqlalchemy import Connection, bindparam, delete, select

from llmgw.proto.base import Message
from llmgw.proto.fleet import Keeps
from llmgw.proto.maintenance import drain_ref
from llmgw.store import bulk, operations, wakeups
from llmgw.store.database import find
from llmgw.store.tables import claims
from llmgw.store.wakeups import Changed

HEALTH = "health"


class Claim(Message):
    """One owner's reason for keeping a node out of service."""

    node: str
    owner: str
    effect: Literal["cordon", "drain"]
    reason: str
    author: str
    since: float
    grace_ends: float | None = None
    deadline: float | None = None
    keeps: Keeps = "all"


_EVERY = select(claims).order_by(claims.c.since, claims.c.owner)
_ON_NODES = _EVERY.where(claims.c.node.in_(bulk.SOME))
_ITS = claims.c.node.in_(bulk.SOME), claims.c.owner == bindparam("whose")
_OF_OWNER = select(claims).where(*_ITS)
_LIFT = delete(claims).where(*_ITS).returning(claims.c.node)


def by_node(db: Connection) -> defaultdict[str, list[Claim]]:
    found = defaultdict(list)
    for claim in find(db, Claim, _EVERY):
        found[claim.node].append(claim)
    return found


def on_node(db: Connection, node: str) -> list[Claim]:
    return on_nodes(db, [node])[node]


def nodes_of(db: Connection, owner: str) -> list[str]:
    return list(db.scalars(select(claims.c.node).filter_by(owner=owner).order_by(claims.c.node)))


def on_nodes(db: Connection, nodes: Collection[str]) -> defaultdict[str, list[Claim]]:
    found = defaultdict(list)
    for row in bulk.rows(db, _ON_NODES, nodes):
        found[row.node].append(Claim.model_validate(row._asdict()))
    return found


def of_owner(db: Connection, nodes: Collection[str], owner: str) -> dict[str, Claim]:
    """Its claims on these nodes, by node."""
    rows = bulk.rows(db, _OF_OWNER, nodes, whose=owner)
    return {row.node: Claim.model_validate(row._asdict()) for row in rows}


def get(db: Connection, node: str, owner: str) -> Claim | None:
    return of_owner(db, [node], owner).get(node)


def put(db: Connection, *new: Claim) -> None:
    bulk.put(db, claims, [claim.model_dump() for claim in new])
    drains = defaultdict(list)
    for claim in new:
        if claim.effect == "drain":
            drains[claim.author].append(drain_ref(claim.node, claim.owner))
    for author, refs in drains.items():
        operations.request_all(db, refs, author)
    wakeups.notify_all(db, Changed.CLAIM, [f"{claim.node}/{claim.owner}" for claim in new])


def lift(db: Connection, node: str, owner: str) -> bool:
    return bool(lift_all(db, [node], owner))


def lift_all(db: Connection, nodes: Collection[str], owner: str) -> set[str]:
    """Gives the nodes that had such a claim."""
    lifted = {node for (node,) in bulk.rows(db, _LIFT, nodes, whose=owner)}
    wakeups.notify_all(db, Changed.CLAIM, [f"{node}/{owner}" for node in lifted])
    return lifted


def forget(db: Connection, node: str) -> None:
    for claim in on_node(db, node):
        lift(db, node, claim.owner)
