"""Copies a store from SQLite to PostgreSQL: all of it in one transaction, or nothing."""

import hashlib
import json

from sqlalchemy import Connection, Table, func, insert, inspect, select

from llmgw.store import schema
from llmgw.store.database import Store
from llmgw.store.tables import metadata
from llmgw.util.errors import Refused

BATCH = 2000


def _digest(db: Connection, table: Table) -> tuple[int, int]:
    """The number of rows, and a sum over them that their order does not change."""
    count = total = 0
    for row in db.execute(select(table)):
        values = [value.replace("\0", "\ufffd") if isinstance(value, str) else value for value in row]
        total += int.from_bytes(hashlib.sha256(json.dumps(values, default=repr).encode()).digest())
        count += 1
    return count, total


def _copy(source: Connection, target: Connection, table: Table) -> None:
    for rows in source.execute(select(table)).mappings().partitions(BATCH):
        target.execute(insert(table), [dict(row) for row in rows])
    if (column := table.autoincrement_column) is not None:
        # Or the next row would be given the number 1 again.
        after = func.coalesce(func.max(column), 0) + 1
        target.execute(
            select(func.setval(func.pg_get_serial_sequence(table.name, column.name), after, False))
        )


def move(old: Store, new: Store) -> dict[str, int]:
    """Gives the rows of each table. It may be repeated, for as long as nothing has used the copy."""
    upgrade = schema.migrator()
    with old.writing() as source, new.writing() as target:
        wanted = {table: _digest(source, table) for table in metadata.sorted_tables}
        if not inspect(target).get_table_names():
            upgrade(target)
            for table in wanted:
                _copy(source, target, table)
            if wrong := [table.name for table in wanted if _digest(target, table) != wanted[table]]:
                raise Refused(
                    f"the copy of {', '.join(wrong)} differs from the original, so nothing was moved"
                )
        elif schema.format_of(target) != schema.HEAD or any(_digest(target, t) != wanted[t] for t in wanted):
            raise Refused(
                f"{new.place} is in use: it has tables. Nothing was moved; create an empty database, "
                "and name that in `store`"
            )
    return {table.name: count for table, (count, _) in wanted.items()}
