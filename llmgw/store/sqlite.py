"""The store in a file, for one server."""

import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event


def _prepare(journal: str, connection: sqlite3.Connection, _: object) -> None:
    # The driver's own BEGIN comes too late for a read to be one snapshot, so `begin` issues it.
    connection.isolation_level = None
    connection.execute(f"PRAGMA journal_mode={journal}")
    # An acknowledged command must survive a power cut.
    connection.execute("PRAGMA synchronous=FULL")


class Sqlite:
    """Begins the store's transactions on an SQLite file."""

    def __init__(self, path: Path, *, one_file: bool = False) -> None:
        self.place = str(path)
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": 30},
            max_overflow=-1,
            hide_parameters=True,
        )
        event.listen(self.engine, "connect", partial(_prepare, "DELETE" if one_file else "WAL"))

    def begin(self, *, writing: bool) -> Connection:
        db = self.engine.connect()
        try:
            db.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
        except BaseException:
            db.close()
            raise
        return db

    def explain(self, error: BaseException | None) -> str:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return "its disk is full; free some space and try again"
        return str(error)

    def listen(self, on_write: Callable[[], None]) -> None:
        """SQLite has no way to tell, and no other server."""

    def close(self) -> None:
        self.engine.dispose()
