"""The table on the disk: a line for each piece of a whole table, and then the changes to it."""

import logging
import os
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from llmgw.proto.routes import TablePiece
from llmgw.proto.table_text import TableText
from llmgw.util.files import explain, locked, write_atomic

log = logging.getLogger(__name__)


class TableFile:
    """Keeps the table on the disk, so that a gateway can start with no server.

    A change is appended. Once the changes outweigh the table, the file is written afresh.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._arrived: deque[tuple[list[bytes], bool, bool]] = deque()
        self._lock = threading.Lock()
        self._lines: list[bytes] = []
        """What the file should hold."""
        self._written = 0
        """How many of those it does hold."""
        self._room = 0
        """Bytes of changes that may still be added before they are merged into the table."""
        self._stamp: tuple[int, int, int] | None = None
        self._unsaved = self._failing = False
        self._holds_revoked_key = False

    def read(self) -> list[bytes]:
        lines = self.path.read_bytes().split(b"\n")
        # What follows the last line end was cut short by a crash. Release 0.1.0 wrote one line with no end.
        return lines[:-1] or lines

    def add(self, lines: list[bytes], *, whole: bool, revokes: bool) -> None:
        """Does not block. A whole table with no lines deletes the file."""
        self._arrived.append((lines, whole, revokes))

    def save(self) -> bool:
        """Blocks on the disk, so call it in a thread."""
        with self._lock:
            while self._arrived:
                lines, whole, revokes = self._arrived.popleft()
                self._take(lines, whole)
                if revokes:
                    self._holds_revoked_key = True
            try:
                if self._unsaved:
                    self._write()
            except OSError as error:
                if not self._failing:
                    log.warning("serving from memory: %s", explain(error, self.path))
                self._failing = True
                if self._holds_revoked_key:
                    # Or the next gateway would accept that key until it reached a server.
                    with suppress(OSError):
                        self.path.unlink()
                return False
            self._unsaved = self._failing = self._holds_revoked_key = False
            return True

    def _take(self, lines: list[bytes], whole: bool) -> None:
        self._unsaved = True
        if whole:
            self._lines, self._written, self._room = lines, 0, sum(map(len, lines))
            return
        self._lines += lines
        self._room -= sum(map(len, lines))
        if self._room < 0:
            self._take(_merged(self._lines), whole=True)

    def _write(self) -> None:
        # During a restart, the gateway that is finishing its streams writes here too.
        with locked(self.path.with_suffix(".lock")):
            if not self._lines:
                self.path.unlink(missing_ok=True)
            elif self._written and self._stamp == self._stamp_now():
                with self.path.open("ab") as file:
                    file.write(b"\n".join([*self._lines[self._written :], b""]))
                    file.flush()
                    os.fsync(file.fileno())
            else:
                write_atomic(self.path, b"\n".join([*self._lines, b""]))
            self._written, self._stamp = len(self._lines), self._stamp_now()

    def _stamp_now(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def _merged(lines: list[bytes]) -> list[bytes]:
    table = TableText()
    for line in lines:
        piece = TableText.of_piece(TablePiece.model_validate_json(line))
        table.head = piece.head or table.head
        table.add(piece, keep_removals=False)
    return list(table.pieces())
