"""Rows as objects, and what follows from them, made once for as long as the rows stay the same.

Parsing a large fleet costs far more than reading it, and little of it changes between two readings. Every row
is still read and compared each time, so nothing here can be stale.
"""

from collections.abc import Callable, Collection
from copy import copy
from functools import wraps
from typing import Any, Generic, TypeVar

from sqlalchemy import JSON, ColumnElement, Connection, Table, Text, cast

T = TypeVar("T")
ANSWERS = "llmgw_answers"
"""An option that only the connection of a read transaction has."""


def unparsed(table: Table) -> list[ColumnElement[Any]]:
    """The table's columns, with JSON left as its text."""
    return [cast(each, Text).label(each.name) if isinstance(each.type, JSON) else each for each in table.c]


def once_a_reading(query: Callable[[Connection], T]) -> Callable[[Connection], T]:
    """A read transaction sees one state of the store, so it need not ask twice. Each caller gets a shallow copy."""

    @wraps(query)
    def ask(db: Connection) -> T:
        answers: dict[object, T] | None = db.get_execution_options().get(ANSWERS)
        if answers is None:
            return query(db)
        if query not in answers:
            answers[query] = query(db)
        return copy(answers[query])

    return ask


class ParseCache(Generic[T]):
    """Keeps what was made from each row, for as long as the row stays the same.

    Threads share it. At worst, two of them make the same thing. Nobody may change what it gives.
    """

    def __init__(self, make: Callable[..., T]) -> None:
        self._make = make
        self._known: dict[str, tuple[tuple[object, ...], T]] = {}

    def of(self, id: str, *inputs: object) -> T:
        """An input that is the same object as last time costs nothing to compare."""
        known = self._known.get(id)
        if known is None or known[0] != inputs:
            known = self._known[id] = inputs, self._make(*inputs)
        return known[1]

    def keep_only(self, ids: Collection[str]) -> None:
        self._known = {id: known for id, known in self._known.copy().items() if id in ids}
