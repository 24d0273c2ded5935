"""A server vouches in one row for all the nodes that report to it on time, so that their reports cost no writes."""

import time
from collections.abc import Collection

from sqlalchemy import Connection, bindparam, delete, func, select

from llmgw.store import bulk
from llmgw.store.database import upsert
from llmgw.store.tables.hearing import listeners, punctual_nodes

_OF_LISTENER = punctual_nodes.c.listener == bindparam("by")
_NODES = select(punctual_nodes.c.node).where(_OF_LISTENER)
_COUNT = select(func.count()).where(_OF_LISTENER)
_OF_NODE = punctual_nodes.c.node == bindparam("id")


def vouch(db: Connection, listener: str, heard_at: float) -> None:
    upsert(db, listeners, {"id": listener}, written_at=time.time(), heard_at=heard_at)


def add(db: Connection, listener: str, nodes: Collection[str]) -> None:
    """Takes them over from any other listener."""
    bulk.put(db, punctual_nodes, [{"node": node, "listener": listener} for node in nodes])


def drop(db: Connection, listener: str, nodes: Collection[str]) -> None:
    """Leaves those that another listener has taken over."""
    if nodes:
        db.execute(
            delete(punctual_nodes).where(_OF_NODE, _OF_LISTENER),
            [{"id": node, "by": listener} for node in nodes],
        )


def count(db: Connection, listener: str) -> int:
    return int(db.scalar(_COUNT, {"by": listener}) or 0)


def nodes_of(db: Connection, listener: str) -> set[str]:
    return set(db.scalars(_NODES, {"by": listener}))


def forget_node(db: Connection, node: str) -> None:
    db.execute(delete(punctual_nodes).where(_OF_NODE), {"id": node})


def forget_idle_listeners(db: Connection) -> None:
    has_nodes = select(punctual_nodes).where(punctual_nodes.c.listener == listeners.c.id).exists()
    db.execute(delete(listeners).where(~has_nodes))
