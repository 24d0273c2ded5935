"""Nodes' turns of maintenance. Each is the intent of an operation `maintain/NODE/OWNER`."""

from sqlalchemy import Connection, update

from llmgw.proto.turns import OWNERS, Turn, turn_ref
from llmgw.store import operations
from llmgw.store.tables import operations as table


def last(db: Connection, node: str, owner: str) -> Turn | None:
    """Also one that has ended."""
    found = operations.get(db, turn_ref(node, owner).id)
    return Turn.model_validate(found.intent) if found and found.intent else None


def under_way(db: Connection, node: str) -> Turn | None:
    """A node has at most one, whatever its owner."""
    for found in operations.among(db, [turn_ref(node, owner).id for owner in OWNERS]):
        if found.state == "running":
            return Turn.model_validate(found.intent)
    return None


def all_under_way(db: Connection) -> list[Turn]:
    running = (each for each in operations.of_kind(db, "MaintainNode") if each.state == "running")
    return [Turn.model_validate(each.intent) for each in running]


def save(db: Connection, turn: Turn) -> None:
    """For the workflow's own progress, which needs no signal."""
    db.execute(update(table).filter_by(id=turn.ref.id).values(intent=turn.model_dump(mode="json")))
