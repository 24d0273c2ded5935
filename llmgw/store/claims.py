"""Why nodes are out of service. Each owner has at most one claim on a node, and lifts only its own."""

from collections import defaultdict
from typing import Any, Literal

from sqlalchemy import Connection, delete, select

from llmgw.proto.base import Message
from llmgw.proto.fleet import Keeps
from llmgw.proto.maintenance import drain_ref
from llmgw.store import operations, wakeups
from llmgw.store.database import find, upsert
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


def _find(db: Connection, *conditions: Any) -> list[Claim]:
    return find(db, Claim, select(claims).where(*conditions).order_by(claims.c.since, claims.c.owner))


def by_node(db: Connection) -> defaultdict[str, list[Claim]]:
    found = defaultdict(list)
    for claim in _find(db):
        found[claim.node].append(claim)
    return found


def on_node(db: Connection, node: str) -> list[Claim]:
    return _find(db, claims.c.node == node)


def nodes_of(db: Connection, owner: str) -> list[str]:
    return list(db.scalars(select(claims.c.node).filter_by(owner=owner).order_by(claims.c.node)))


def get(db: Connection, node: str, owner: str) -> Claim | None:
    return next(iter(_find(db, claims.c.node == node, claims.c.owner == owner)), None)


def put(db: Connection, claim: Claim) -> None:
    key = {"node": claim.node, "owner": claim.owner}
    upsert(db, claims, key, **claim.model_dump(exclude=set(key)))
    if claim.effect == "drain":
        operations.request(db, drain_ref(claim.node, claim.owner), claim.author)
    wakeups.notify(db, Changed.CLAIM, f"{claim.node}/{claim.owner}")


def lift(db: Connection, node: str, owner: str) -> bool:
    lifted = bool(db.execute(delete(claims).filter_by(node=node, owner=owner)).rowcount)
    if lifted:
        wakeups.notify(db, Changed.CLAIM, f"{node}/{owner}")
    return lifted


def forget(db: Connection, node: str) -> None:
    for claim in on_node(db, node):
        lift(db, node, claim.owner)
