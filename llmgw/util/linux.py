"""System calls that Python lacks. It needs only the standard library, as some of its users must."""

import ctypes
import os
import signal
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1


def checked(result: int) -> int:
    """Raises `OSError` for a call that has failed."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> int:
    return int(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """This process gets the signal when the thread that started it ends."""
    prctl(_PR_SET_PDEATHSIG, number)


def sync_file_system(path: Path) -> None:
    """Writes out all that is pending on the disk that holds `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    libc.syncfs(descriptor)
    os.close(descriptor)
