"""Disk space that is set aside for a small file, so that it can still be replaced when the disk is full.

Two hidden spare files lie beside it. New content is written over one of them, which needs no new block, and the
two files then swap names. The content is padded with white space, so this suits only JSON, PEM and the like.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmgw.util.linux import libc

HEADROOM = 32 * 1024
"""How much a file can grow while the disk is full."""

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def spares_of(path: Path) -> list[Path]:
    """Two, because the first swap leaves the old file, which has no headroom, in a spare's place."""
    return [path.with_name(f".{path.name}.spare{number}") for number in (1, 2)]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


@contextmanager
def _locked_folder(path: Path) -> Iterator[int]:
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(folder)


def reserve(*paths: Path) -> None:
    """Sets space aside, as far as there is any. `write_atomic` uses it, and keeps it topped up."""
    for path in paths:
        with suppress(OSError), _locked_folder(path):
            wanted = _size(path) + HEADROOM
            for spare in spares_of(path):
                if (lacking := wanted - _size(spare)) > 0:
                    with open(spare, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                        file.write(b" " * lacking)


def is_reserved(path: Path) -> bool:
    return any(spare.exists() for spare in spares_of(path))


def replace(path: Path, content: bytes, mode: int) -> None:
    with _locked_folder(path) as folder:
        spare = max((each for each in spares_of(path) if each.exists()), key=_size)
        with spare.open("r+b") as file:
            # Never shorter than it was, or another program would take the blocks.
            file.write((content + b"\n").ljust(_size(spare)))
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        names = (_AT_FDCWD, os.fsencode(spare), _AT_FDCWD, os.fsencode(path))
        if libc.renameat2(*names, _RENAME_EXCHANGE):
            # There is no old file, or this file system cannot swap. That uses the spare up.
            spare.replace(path)
        os.fsync(folder)
