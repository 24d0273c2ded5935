"""Copies a store that is in use into an SQLite file, as it was at one moment."""

import os
from contextlib import closing
from pathlib import Path

from sqlalchemy import JSON, Column, Connection, MetaData, Table, insert, inspect, select

from llmgw.store import schema
from llmgw.store.database import Store
from llmgw.store.move import BATCH
from llmgw.store.tables.base import Json
from llmgw.store.tables.sso import refresh_tokens
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import sync_folder


def tables_in(db: Connection) -> list[Table]:
    """As the database has them. The code's own are those of the newest format, which it may not have yet."""
    found, tables = inspect(db), MetaData()
    for name in set(found.get_table_names()) - {"alembic_version"}:
        columns = [
            Column(each["name"], Json if isinstance(each["type"], JSON) else each["type"].as_generic())
            for each in found.get_columns(name)
        ]
        Table(name, tables, *columns)
    return tables.sorted_tables


def snapshot(store: Store, file: Path) -> str:
    """Gives its format. The store is only read, and in one transaction, so no writer waits."""
    copy = Store(file, migrate=False, one_file=True)
    with closing(copy), store.reading() as source, copy.writing() as target:
        if (found := schema.format_of(source)) is None:
            raise Refused(f"{store.place} is empty, so there is nothing to back up")
        schema.migrator(found)(target)
        for table in tables_in(target):
            target.execute(table.delete())
            if table.name == refresh_tokens.name:
                # A backup also holds the secret that seals them, and by its restore most would be spent.
                continue
            for rows in source.execute(select(table)).mappings().partitions(BATCH):
                target.execute(insert(table), [dict(row) for row in rows])
    return found


def remove_database(file: Path) -> None:
    """With its logs, which SQLite would apply to the next file of that name."""
    for end in ("-journal", "-wal", "-shm", ""):
        Path(f"{file}{end}").unlink(missing_ok=True)


def migrate_safely(store: Store, folder: Path) -> None:
    """First keeps a copy in `folder` that the earlier release can open."""
    with store.reading() as db:
        earlier = schema.format_of(db) not in (None, schema.HEAD)
    if earlier:
        partial = folder / "safety-copy.partial"
        try:
            remove_database(partial)
            os.close(os.open(partial, os.O_CREAT, 0o600))
            # Another server may have migrated it meanwhile, and then has the copy.
            if (found := snapshot(store, partial)) != schema.HEAD:
                remove_database(kept := folder / f"llmgw.format-{found}.db")
                partial.replace(kept)
                sync_folder(folder)
        except (OSError, Unavailable) as error:
            raise Unavailable(
                f"the store is not migrated, because its safety copy cannot be made in {folder}: {error}"
            ) from None
        finally:
            remove_database(partial)
    store.migrate()
