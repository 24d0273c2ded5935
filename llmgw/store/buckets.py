"""What the tables of time buckets share."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Insert,
    Table,
    bindparam,
    case,
    cast,
    insert,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite

from llmgw.proto.traffic import MOST

T = TypeVar("T")

MOST_POINTS = 1000
PARAMETERS = 500
"""How many values one statement is given in a list."""
_STEPS = (1, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400)


def floor(moment: float, span: int) -> int:
    return int(moment // span) * span


def grid(since: float, until: float, points: int, span: int) -> range:
    """The starts of about `points` steps. A step is a multiple of `span`, so that no stored bucket is split."""
    least = max((until - since) / min(max(points, 1), MOST_POINTS), span)
    fitting = (step for step in _STEPS if step >= least and step % span == 0)
    step = next(fitting, math.ceil(least / 86400) * 86400)
    return range(floor(since, step), math.ceil(until), step)


def parts(values: Iterable[T]) -> Iterator[list[T]]:
    listed = list(values)
    return (listed[start : start + PARAMETERS] for start in range(0, len(listed), PARAMETERS))


def capped(count: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(case((count > MOST, MOST), else_=count), BigInteger)


def adding(db: Connection, table: Table, counts: tuple[str, ...]) -> Insert:
    """An insert that adds to the `counts` of a row that is there already."""
    return _adding(db.dialect.name, table, counts)


@cache
def _adding(dialect: str, table: Table, counts: tuple[str, ...]) -> Insert:
    new = sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)
    sums = {name: capped(table.c[name] + new.excluded[name]) for name in counts}
    return new.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums)


def write(
    db: Connection, table: Table, rows: Mapping[Any, Mapping[str, Any]], stored: Container[Any]
) -> None:
    """`rows` are by primary key, as tuples. Two statements for all of them: other writers wait meanwhile."""
    names = [column.name for column in table.primary_key]
    fresh, changed = [], []
    for place, values in rows.items():
        if place in stored:
            changed.append(
                {f"of_{name}": part for name, part in zip(names, place, strict=True)} | dict(values)
            )
        else:
            fresh.append(dict(zip(names, place, strict=True)) | dict(values))
    if fresh:
        db.execute(insert(table), fresh)
    if changed:
        db.execute(
            update(table).where(*(table.c[name] == bindparam(f"of_{name}") for name in names)), changed
        )
