"""When each node's GPUs have had faults, and when it was repaired."""

from pydantic import Field
from sqlalchemy import Connection, delete, select

from llmgw.proto.base import Message
from llmgw.store.database import upsert
from llmgw.store.tables.health import fault_history

KEPT = 24
"""Of each node's onsets, and of its repairs."""


class History(Message):
    """One node's latest faults and repairs, the oldest first."""

    sick: bool = False
    onsets: list[float] = Field(default_factory=list)
    """When it went from having no fault to having one."""
    repairs: list[float] = Field(default_factory=list)
    unrepaired: str = ""
    """Why `health.repair` leaves it alone just now."""


def every(db: Connection) -> dict[str, History]:
    return {row.node: History.model_validate(row.history) for row in db.execute(select(fault_history))}


def get(db: Connection, node: str) -> History:
    return History.model_validate(db.scalar(select(fault_history.c.history).filter_by(node=node)) or {})


def _change(db: Connection, node: str, **values: object) -> None:
    history = get(db, node).model_copy(update=values)
    upsert(db, fault_history, {"node": node}, history=history.model_dump(mode="json"))


def follow(db: Connection, node: str, *, sick: bool, now: float) -> None:
    history = get(db, node)
    if sick != history.sick:
        onsets = [*history.onsets, now][-KEPT:] if sick else history.onsets
        _change(db, node, sick=sick, onsets=onsets, unrepaired="")


def note_repair(db: Connection, node: str, now: float) -> None:
    _change(db, node, repairs=[*get(db, node).repairs, now][-KEPT:], unrepaired="")


def note_unrepaired(db: Connection, node: str, why: str) -> None:
    if get(db, node).sick:
        _change(db, node, unrepaired=why)


def forget(db: Connection, node: str) -> None:
    db.execute(delete(fault_history).filter_by(node=node))
