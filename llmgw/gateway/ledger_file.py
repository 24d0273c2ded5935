"""The ledger on the disk, so that budgets hold when a gateway restarts with no server. It blocks on the disk."""

import secrets
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llmgw.gateway.local_database import LocalDatabase
from llmgw.proto.budgets import period_name

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS gateway (id INTEGER PRIMARY KEY, source TEXT, gateways INTEGER);
CREATE TABLE IF NOT EXISTS balances (
    period TEXT, payer TEXT, own INTEGER, stored INTEGER, others INTEGER, others_held INTEGER,
    PRIMARY KEY (period, payer)
) WITHOUT ROWID;
"""
# Other workers write the same rows, and so does a gateway that is finishing its streams after a restart.
_SAVE = """
INSERT INTO balances VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (period, payer) DO UPDATE SET
own = max(own, excluded.own), stored = excluded.stored, others = excluded.others, others_held = excluded.others_held
"""
_FORGET = "DELETE FROM balances WHERE period < :month OR (period > :month AND period < :day)"


class Saved(NamedTuple):
    """A `Balance` as the file has it."""

    period: str
    payer: str
    own: int
    stored: int
    others: int
    others_held: int


class LedgerFile:
    """Keeps one gateway's balances, writing only those that change, and the name that servers know them by.

    Make it before the workers are forked: they count together, so they must all tell it under one name.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._db = LocalDatabase(folder / f"{name}.spending", "what budgets have spent", self._set_up)
        self._lock = threading.Lock()
        self.source = secrets.token_hex(12)
        with self._lock, self._db.tolerating_errors():
            (self.source,) = self._db.open().execute("SELECT source FROM gateway").fetchone()
        self.close()

    def read(self) -> tuple[int, list[Saved]]:
        """The number of gateways, which is 0 if the balances are not known, and the balances."""
        with self._lock, self._db.tolerating_errors():
            db = self._db.open()
            (gateways,) = db.execute("SELECT gateways FROM gateway").fetchone()
            return gateways, [Saved(*row) for row in db.execute("SELECT * FROM balances")]
        return 0, []

    def save(self, rows: Sequence[Saved], gateways: int | None) -> bool:
        """Give `gateways` only once the file has, with these rows, every balance."""
        yesterday = time.time() - 86400
        with self._lock, self._db.tolerating_errors():
            with self._db.open() as db:
                db.executemany(_SAVE, rows)
                db.execute(
                    _FORGET, {"month": period_name("month", yesterday), "day": period_name("day", yesterday)}
                )
                if gateways is not None:
                    db.execute("UPDATE gateway SET gateways = ?", (gateways,))
            self._db.failing = False
            return True
        return False

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _set_up(self, db: sqlite3.Connection) -> None:
        db.executescript(_SCHEMA)
        with db:
            db.execute("INSERT OR IGNORE INTO gateway VALUES (1, ?, 0)", (self.source,))
