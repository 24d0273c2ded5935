"""The roll of a script or a reboot over the fleet, which is the intent of the operation `roll`."""

from sqlalchemy import Connection

from llmgw.proto.rolls import ROLL, Roll
from llmgw.store import operations


def last(db: Connection) -> Roll | None:
    """Also one that has ended."""
    found = operations.get(db, ROLL.id)
    return Roll.model_validate(found.intent) if found and found.intent else None


def under_way(db: Connection) -> Roll | None:
    found = operations.get(db, ROLL.id)
    return Roll.model_validate(found.intent) if found and found.intent and found.state == "running" else None


def save(db: Connection, roll: Roll) -> None:
    operations.save_intent(db, ROLL.id, roll)
