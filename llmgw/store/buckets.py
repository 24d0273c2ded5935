"""What the tables of time buckets share."""

import math
from functools import cache
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, Insert, Table, case, cast

from llmgw.proto.traffic import MOST
from llmgw.store import bulk

MOST_POINTS = 1000
TIMES_AT_ONCE = 500
"""How many buckets one statement is given in a list."""
_STEPS = (1, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400)


def floor(moment: float, span: int) -> int:
    return int(moment // span) * span


def grid(since: float, until: float, points: int, span: int) -> range:
    """The starts of about `points` steps. A step is a multiple of `span`, so that no stored bucket is split."""
    least = max((until - since) / min(max(points, 1), MOST_POINTS), span)
    fitting = (step for step in _STEPS if step >= least and step % span == 0)
    step = next(fitting, math.ceil(least / 86400) * 86400)
    return range(floor(since, step), math.ceil(until), step)


def capped(count: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(case((count > MOST, MOST), else_=count), BigInteger)


def adding(db: Connection, table: Table, counts: tuple[str, ...]) -> Insert:
    """An insert that adds to the `counts` of a row that is there already."""
    return _adding(db.dialect.name, table, counts)


@cache
def _adding(dialect: str, table: Table, counts: tuple[str, ...]) -> Insert:
    new = bulk.insert_into(dialect, table)
    sums = {name: capped(table.c[name] + new.excluded[name]) for name in counts}
    return new.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums)
