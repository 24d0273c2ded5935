"""Nodes' turns of maintenance. Each is the intent of an operation `maintain/NODE/OWNER`."""

import time
from collections.abc import Collection

from sqlalchemy import Connection

from llmgw.proto.turns import OWNERS, OpenScript, Turn, turn_ref
from llmgw.store import nodes, operations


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


def open_script(db: Connection, node: str) -> OpenScript | None:
    """One that may be running now, even if its turn has ended."""
    for owner in OWNERS:
        if (turn := last(db, node, owner)) and (script := turn.open_script) and script.until > time.time():
            found = nodes.get(db, node)
            if found and found.machine.boot_id == script.boot_id:
                return script
    return None


def close_script(db: Connection, node: str) -> None:
    for owner in OWNERS:
        if (turn := last(db, node, owner)) and turn.open_script:
            save(db, turn.model_copy(update={"open_script": None}))


def at_work(db: Connection, ids: Collection[str]) -> list[str]:
    """Those of the nodes whose turn is past its drain, or has left a script running."""
    found = []
    for each in operations.among(db, [turn_ref(id, owner).id for id in ids for owner in OWNERS]):
        turn = Turn.model_validate(each.intent)
        if (each.state == "running" and "drain" in turn.done) or (
            turn.open_script and open_script(db, turn.node)
        ):
            found.append(turn.node)
    return sorted(set(found))


def save(db: Connection, turn: Turn) -> None:
    operations.save_intent(db, turn.ref.id, turn)
