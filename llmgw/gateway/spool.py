"""What no server has stored yet. It blocks on the disk, so call it in a thread."""

import logging
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from llmgw.gateway.local_database import LocalDatabase
from llmgw.proto.traffic import Batch

log = logging.getLogger(__name__)

SPOOL_FILE = "usage.db"
MOST_ON_DISK = 256 * 2**20
REPORT_BYTES = 256 * 1024

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS batches (id INTEGER PRIMARY KEY AUTOINCREMENT, worker INTEGER, body BLOB);
"""
_SIZE = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_OWN = "(worker = ? OR worker >= ?)"
_OLDEST = f"SELECT id, body FROM batches WHERE {_OWN} ORDER BY id"

B = TypeVar("B")


@dataclass
class Pending(Generic[B]):
    """The oldest batches that no server has stored, as many as fit one report."""

    batches: list[B] = field(default_factory=list)
    more: bool = False
    last_row: int = 0
    inode: int = 0


class BaseSpool(ABC, Generic[B]):
    """Keeps batches on the disk until a server has stored them.

    One file for all workers. Each sends what was written under its number, so a successor inherits it.
    """

    FILE: str
    WHAT: str
    """For messages."""
    MOST_IN_MEMORY: int
    """Batches, while the disk takes none."""

    def __init__(self, folder: Path, worker: int = 0, workers: int = 1, most: int = MOST_ON_DISK) -> None:
        self._db = LocalDatabase(folder / self.FILE, self.WHAT, lambda db: db.executescript(_SCHEMA))
        self._worker = worker
        # The first also takes the rows of workers that a smaller `workers` has done away with.
        self._own = (worker, workers if worker == 0 else 2**31)
        self._most = most
        self._unwritten: deque[B] = deque()
        self._on_disk = False
        self._lock = threading.Lock()
        self._overflowing = False

    @abstractmethod
    def _encode(self, batch: B) -> bytes: ...

    @abstractmethod
    def _decode(self, body: bytes) -> B: ...

    def _dropped(self, batch: B) -> None:
        """Called for each batch that is pushed out."""

    def _read(self, body: bytes) -> B | None:
        try:
            return self._decode(body)
        except (ValueError, TypeError, msgspec.DecodeError):
            log.error("dropping a batch of %s in %s that cannot be read", self.WHAT, self._db.file)
            return None

    def add(self, batch: B) -> None:
        with self._lock:
            self._unwritten.append(batch)
            if len(self._unwritten) > self.MOST_IN_MEMORY:
                self._dropped(self._unwritten.popleft())
            with self._db.tolerating_errors():
                with self._db.open() as db:
                    rows = [(self._worker, self._encode(each)) for each in self._unwritten]
                    db.executemany("INSERT INTO batches (worker, body) VALUES (?, ?)", rows)
                    self._trim(db)
                self._unwritten.clear()
                self._on_disk = True
                self._db.failing = False

    def oldest(self) -> Pending[B]:
        with self._lock:
            pending, size, whole = Pending[B](), 0, False
            with self._db.tolerating_errors(), closing(self._db.open().execute(_OLDEST, self._own)) as rows:
                pending.inode = self._db.inode
                for row, body in rows:
                    if size >= REPORT_BYTES:
                        pending.more = True
                        return pending
                    pending.last_row, size = row, size + len(body)
                    if (batch := self._read(body)) is not None:
                        pending.batches.append(batch)
                whole = True
            # Sent ahead of any on the disk, these would make the server take those for repeats.
            if whole or not self._on_disk:
                self._on_disk = bool(pending.last_row)
                for batch in self._unwritten:
                    if size >= REPORT_BYTES:
                        pending.more = True
                        break
                    pending.batches.append(batch)
                    size += len(self._encode(batch))
            return pending

    def remove(self, pending: Pending[B]) -> None:
        with self._lock:
            while self._unwritten and any(self._unwritten[0] is batch for batch in pending.batches):
                self._unwritten.popleft()
            if pending.last_row:
                with self._db.tolerating_errors(), self._db.open() as db:
                    if pending.inode == self._db.inode:
                        db.execute(
                            f"DELETE FROM batches WHERE {_OWN} AND id <= ?",
                            (*self._own, pending.last_row),
                        )
                self._overflowing = False

    def close(self) -> None:
        with self._lock:
            if self._unwritten:
                log.error(
                    "losing %d s of %s that no server and no disk took", len(self._unwritten), self.WHAT
                )
            self._db.close()

    def _trim(self, db: sqlite3.Connection) -> None:
        while db.execute(_SIZE).fetchone()[0] > self._most:
            if not self._overflowing:
                log.error(
                    "%s is full; dropping the oldest %s until a server takes some", self._db.file, self.WHAT
                )
            self._overflowing = True
            if not (oldest := db.execute("SELECT id, body FROM batches ORDER BY id LIMIT 1").fetchone()):
                return
            db.execute("DELETE FROM batches WHERE id = ?", oldest[:1])
            if (batch := self._read(oldest[1])) is not None:
                self._dropped(batch)


class Spool(BaseSpool[Batch]):
    """Keeps usage."""

    FILE = SPOOL_FILE
    WHAT = "usage"
    MOST_IN_MEMORY = 3600

    def _encode(self, batch: Batch) -> bytes:
        return batch.model_dump_json().encode()

    def _decode(self, body: bytes) -> Batch:
        return Batch.model_validate_json(body)
