"""Reading and writing many rows with a few statements. One statement costs as much as ten more rows in it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import BindParameter, Connection, Executable, Insert, Table, bindparam
from sqlalchemy.dialects import postgresql, sqlite

T = TypeVar("T")

SOME: BindParameter[Any] = bindparam("some", expanding=True)
"""Stands for the values that `rows` and `run` are given, as in `column.in_(SOME)`."""
AT_ONCE = 10_000
"""A statement takes only so many parameters."""


def parts(values: Iterable[T], size: int = AT_ONCE) -> Iterator[list[T]]:
    listed = list(values)
    return (listed[start : start + size] for start in range(0, len(listed), size))


def rows(db: Connection, query: Executable, some: Collection[object], **more: object) -> list[Any]:
    return [row for part in parts(some) for row in db.execute(query, {"some": part, **more}).all()]


def run(db: Connection, statement: Executable, some: Collection[object], **more: object) -> None:
    for part in parts(some):
        db.execute(statement, {"some": part, **more})


def insert_into(dialect: str, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that can be told what to do with a row that is there already."""
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


@cache
def _upsert(dialect: str, table: Table, columns: tuple[str, ...]) -> Insert:
    new = insert_into(dialect, table)
    values = {name: new.excluded[name] for name in columns if not table.c[name].primary_key}
    return new.on_conflict_do_update(index_elements=list(table.primary_key), set_=values)


def put(db: Connection, table: Table, new: Sequence[Mapping[str, Any]]) -> None:
    """Adds the rows, or changes those with the same keys. All name the same columns, among them each required one."""
    if new:
        db.execute(_upsert(db.dialect.name, table, tuple(new[0])), new)
