"""Follows /dev/kmsg, or a file or pipe in its format."""

import os
import re
from pathlib import Path
from typing import NamedTuple

DEVICE = Path("/dev/kmsg")
_RECORD = re.compile(rb"([0-9]{1,5}),([0-9]{1,19}),[0-9]+,[^;]*;(.*)")
_LONGEST = 8192
"""The kernel refuses a read that is shorter than its next record."""
_MOST_READS = 100_000


class Record(NamedTuple):
    """One message of the kernel's own."""

    number: int
    """It rises through one boot."""
    text: str


def parse(line: bytes) -> Record | None:
    """The kernel gives whatever a program writes to its log a facility other than its own, which is 0."""
    match = _RECORD.fullmatch(line)
    if match is None or int(match[1]) >> 3:
        return None
    return Record(int(match[2]), match[3].decode(errors="replace").replace("\\x0a", " ").strip())


class KernelLog:
    """Gives each record once, beginning with the oldest that the kernel still has. It never waits."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._unfinished = b""

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def read(self) -> list[Record]:
        """After an `OSError`, the next call begins again."""
        if self._descriptor is None:
            self._descriptor, self._unfinished = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK), b""
        records: list[Record] = []
        for _ in range(_MOST_READS):
            try:
                data = os.read(self._descriptor, _LONGEST)
            except BrokenPipeError:
                # Records were overwritten before they were read. The next read gives the oldest that is left.
                continue
            except BlockingIOError:
                break
            except OSError:
                self.close()
                raise
            if not data:
                break
            *lines, rest = (self._unfinished + data).split(b"\n")
            self._unfinished = rest[:_LONGEST]
            records += filter(None, map(parse, lines))
        return records

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
