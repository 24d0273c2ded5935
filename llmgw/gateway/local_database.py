"""A SQLite file that a gateway's workers share, and can do without. It blocks on the disk."""

import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from llmgw.util.files import locked

log = logging.getLogger(__name__)

_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class LocalDatabase:
    """Opens the file when it is needed, and again after an error. Only one thread at a time may use it."""

    def __init__(self, file: Path, what: str, set_up: Callable[[sqlite3.Connection], object]) -> None:
        """`what` names its content in messages. `set_up` makes its tables, and is called at each opening."""
        self.file = file
        self.inode = 0
        """Of the file that was opened last."""
        self.failing = False
        """Whether an error has been logged. Clear it after a write that succeeds."""
        self._what = what
        self._set_up = set_up
        self._db: sqlite3.Connection | None = None

    def open(self) -> sqlite3.Connection:
        if self._db is None:
            # Changing the journal's mode does not wait for a worker that is doing the same.
            with self._locked():
                self.file.touch(0o600)
                self.inode = self.file.stat().st_ino
                self._db = sqlite3.connect(self.file, timeout=2, check_same_thread=False)
                self._set_up(self._db)
        return self._db

    def close(self) -> None:
        if self._db is not None:
            with suppress(sqlite3.Error):
                self._db.close()
            self._db = None

    @contextmanager
    def tolerating_errors(self) -> Iterator[None]:
        """A bad disk must stop neither requests nor reports. A damaged file makes way for a new one."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if not self.failing:
                log.warning("keeping %s in memory; cannot use %s: %s", self._what, self.file, error)
            self.failing = True
            self.close()
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED:
                self._set_aside()

    def _set_aside(self) -> None:
        with suppress(OSError), self._locked():
            # Another worker may have done it already.
            if self.file.stat().st_ino == self.inode:
                moved = self.file.replace(self.file.with_suffix(".damaged"))
                log.error("moved the damaged file to %s", moved)
                for ending in ("-wal", "-shm"):
                    Path(f"{self.file}{ending}").unlink(missing_ok=True)

    def _locked(self) -> AbstractContextManager[object]:
        return locked(self.file.with_suffix(".lock"))
