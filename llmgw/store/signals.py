"""The outbox of commands. Each is stored with its change, and the sweep sends it to its workflow as a signal."""

from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.proto.base import Message
from llmgw.proto.calls import STORED, Ref
from llmgw.store.tables import operations, signals


class Signal(Message):
    """A command that has yet to reach Temporal."""

    operation: str
    generation: int
    name: str
    input: dict[str, Any]


_WAITING = select(signals).order_by(signals.c.generation)


def send(db: Connection, to: Ref, name: str, author: str, reason: str = "", **more: object) -> None:
    """Also to an operation that has ended, whose workflow may still run."""
    raised = update(operations).filter_by(id=to.id).values(generation=operations.c.generation + 1)
    if generation := db.scalar(raised.returning(operations.c.generation)):
        given = {"author": author, "reason": reason, **more, STORED: True}
        db.execute(insert(signals).values(operation=to.id, generation=generation, name=name, input=given))


def waiting(db: Connection) -> list[Signal]:
    """Each operation's are in the order of their commands."""
    return [Signal.model_validate(row._asdict()) for row in db.execute(_WAITING).all()]


def delivered(db: Connection, sent: list[Signal]) -> None:
    for each in sent:
        db.execute(delete(signals).filter_by(operation=each.operation, generation=each.generation))
