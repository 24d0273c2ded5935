"""The ledger on the disk, so that budgets hold when a gateway restarts with no server. It blocks on the disk."""

import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from llmgw.proto.budgets import period_name
from llmgw.util.files import locked

log = logging.getLogger(__name__)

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
        self._file = folder / f"{name}.spending"
        self._db: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._failing = False
        self.source = secrets.token_hex(12)
        with self._tolerating_disk_errors():
            (self.source,) = self._open().execute("SELECT source FROM gateway").fetchone()
        self.close()

    def read(self) -> tuple[int, list[Saved]]:
        """The number of gateways, which is 0 if the balances are not known, and the balances."""
        with self._tolerating_disk_errors():
            db = self._open()
            (gateways,) = db.execute("SELECT gateways FROM gateway").fetchone()
            return gateways, [Saved(*row) for row in db.execute("SELECT * FROM balances")]
        return 0, []

    def save(self, rows: Sequence[Saved], gateways: int | None) -> bool:
        """Give `gateways` only once the file has, with these rows, every balance."""
        yesterday = time.time() - 86400
        with self._tolerating_disk_errors():
            with self._open() as db:
                db.executemany(_SAVE, rows)
                db.execute(
                    _FORGET, {"month": period_name("month", yesterday), "day": period_name("day", yesterday)}
                )
                if gateways is not None:
                    db.execute("UPDATE gateway SET gateways = ?", (gateways,))
            self._failing = False
            return True
        return False

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _open(self) -> sqlite3.Connection:
        if self._db is None:
            # Changing the journal's mode does not wait for a worker that is doing the same.
            with locked(self._file.with_suffix(".spending-lock")):
                self._file.touch(0o600)
                self._db = sqlite3.connect(self._file, timeout=2, check_same_thread=False)
                self._db.executescript(_SCHEMA)
                with self._db:
                    self._db.execute("INSERT OR IGNORE INTO gateway VALUES (1, ?, 0)", (self.source,))
        return self._db

    @contextmanager
    def _tolerating_disk_errors(self) -> Iterator[None]:
        """A bad disk must not stop requests. A damaged file goes, since a server has its counts too."""
        with self._lock:
            try:
                yield
            except (sqlite3.Error, OSError) as error:
                if not self._failing:
                    log.warning(
                        "keeping what budgets have spent in memory; cannot use %s: %s", self._file, error
                    )
                self._failing = True
                self._disconnect()
                if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                    for ending in ("", "-wal", "-shm"):
                        with suppress(OSError):
                            Path(f"{self._file}{ending}").unlink()

    def _disconnect(self) -> None:
        if self._db is not None:
            with suppress(sqlite3.Error):
                self._db.close()
            self._db = None
