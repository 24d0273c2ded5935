"""The outbox of commands. Each is stored with its change, and the sweep sends it to its workflow as a signal."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.proto.base import Message
from llmgw.proto.calls import STORED, Ref
from llmgw.store import bulk
from llmgw.store.database import find
from llmgw.store.tables import operations, signals


class Signal(Message):
    """A command that has yet to reach Temporal."""

    operation: str
    generation: int
    name: str
    input: dict[str, Any]


_RAISE = (
    update(operations)
    .where(operations.c.id.in_(bulk.SOME))
    .values(generation=operations.c.generation + 1)
    .returning(operations.c.id, operations.c.generation)
)
_WAITING = select(signals).order_by(signals.c.generation)


def send(db: Connection, to: Ref, name: str, author: str, reason: str = "", **more: object) -> None:
    """Also to an operation that has ended, whose workflow may still run."""
    send_all(db, [to], name, author, reason, **more)


def send_all(
    db: Connection, to: Iterable[Ref], name: str, author: str, reason: str = "", **more: object
) -> None:
    given = {"author": author, "reason": reason, **more, STORED: True}
    if raised := bulk.rows(db, _RAISE, [ref.id for ref in to]):
        rows = [
            {"operation": id, "generation": number, "name": name, "input": given} for id, number in raised
        ]
        db.execute(insert(signals), rows)


def waiting(db: Connection) -> list[Signal]:
    """Each operation's are in the order of their commands."""
    return find(db, Signal, _WAITING)


def delivered(db: Connection, sent: list[Signal]) -> None:
    for each in sent:
        db.execute(delete(signals).filter_by(operation=each.operation, generation=each.generation))
