"""/etc/passwd and its three companions, changed together.

`useradd` rewrites all four for each user, and `usermod` refuses to move the home of one who is logged in.
"""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmgw.util.errors import Unavailable

ETC = Path("/etc")
LOCK_SECONDS = 15
_TURN = threading.Lock()
"""The lock on the file does not keep one process's threads apart."""


class Table:
    """One file such as /etc/passwd. Lines that nobody changes are written back byte for byte."""

    def __init__(self, name: str) -> None:
        self._path = ETC / name
        self._before = self._path.read_bytes() if name != "gshadow" or self._path.exists() else None
        lines = (self._before or b"").decode(errors="surrogateescape").split("\n")
        self._rows = [line.split(":") for line in (lines[:-1] if lines[-1] == "" else lines)]
        self.by_name = {row[0]: row for row in reversed(self._rows)}

    def row(self, *fields: str) -> list[str]:
        """The row that has this name, to be changed in place. It is added with `fields` if there is none."""
        if fields[0] not in self.by_name:
            self.by_name[fields[0]] = list(fields)
            # What follows NIS's lone `+` is never read.
            last = bool(self._rows) and self._rows[-1][0] == "+"
            self._rows.insert(len(self._rows) - last, self.by_name[fields[0]])
        row = self.by_name[fields[0]]
        row += fields[len(row) :]
        return row

    def remove(self, name: str) -> None:
        self.by_name.pop(name, None)
        self._rows = [row for row in self._rows if row[0] != name]

    def save(self) -> None:
        content = "".join(":".join(row) + "\n" for row in self._rows).encode(errors="surrogateescape")
        if self._before in (None, content):
            return
        fresh, old = self._path.with_name(self._path.name + "+"), self._path.stat()
        fresh.unlink(missing_ok=True)
        try:
            with open(fresh, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(content)
                file.flush()
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
                # The mode, and SELinux's label. Caches of users go by the time, which must be new.
                shutil.copystat(self._path, fresh)
                os.utime(fresh)
                os.fsync(file.fileno())
            fresh.replace(self._path)
        finally:
            fresh.unlink(missing_ok=True)


class Tables:
    """The four files of users and groups, which are edited together."""

    def __init__(self) -> None:
        self.passwd, self.shadow = Table("passwd"), Table("shadow")
        self.group, self.gshadow = Table("group"), Table("gshadow")


@contextmanager
def editing() -> Iterator[Tables]:
    """Holds the lock of `lckpwdf(3)`, as `useradd`, `passwd` and PAM do."""
    with _TURN, _locked():
        tables = Tables()
        yield tables
        # passwd first: it says which users are llmgw's, so the next run completes one that was cut short.
        for table in (tables.passwd, tables.shadow, tables.group, tables.gshadow):
            table.save()


@contextmanager
def _locked() -> Iterator[None]:
    descriptor = os.open(ETC / ".pwd.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise Unavailable("another program, such as `vipw`, holds /etc/passwd locked; let it finish")
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)
