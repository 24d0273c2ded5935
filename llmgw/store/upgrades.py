"""The roll of a release over the fleet, which is the intent of the operation `upgrade`."""

from sqlalchemy import Connection

from llmgw.proto.upgrades import UPGRADE, Roll
from llmgw.store import operations


def under_way(db: Connection) -> Roll | None:
    found = operations.get(db, UPGRADE.id)
    return Roll.model_validate(found.intent) if found and found.intent and found.state == "running" else None


def of_run(db: Connection, run: str) -> Roll | None:
    """None if that upgrade has ended."""
    roll = under_way(db)
    return roll if roll and roll.run == run else None


def save(db: Connection, roll: Roll) -> None:
    operations.save_intent(db, UPGRADE.id, roll)
