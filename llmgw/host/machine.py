"""The machine's processor, C library, memory and processes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from llmgw.host import systemd
from llmgw.util.files import read_system_file

_GRAIN = 128 * 2**20


def glibc_version() -> str | None:
    try:
        return ".".join((os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1].split(".")[:2])
    except (ValueError, OSError, IndexError):
        return None


def machine_id() -> str:
    return read_system_file(Path("/etc/machine-id"))


def boot_id() -> str:
    return read_system_file(Path("/proc/sys/kernel/random/boot_id"))


def kernel() -> str:
    return os.uname().release


def services() -> list[str]:
    """The parts of llmgw's head that have a unit on this machine."""
    return [name for name in ("server", "gateway") if (systemd.UNITS / f"llmgw-{name}.service").exists()]


def cpus() -> int:
    return len(os.sched_getaffinity(0))


def total_memory() -> int:
    return psutil.virtual_memory().total


def foreign_memory(engines: Iterable[int], unified: int = 0) -> int:
    """What programs other than the engines with these pids hold. Coarse, so that most reports can omit it.

    `unified` is what the engines hold through a GPU that shares the host's memory, which no RSS shows.
    """
    memory = psutil.virtual_memory()
    used = memory.total - memory.available - unified
    for pid in engines:
        with suppress(psutil.Error):
            # Mapped files are left out: the kernel already counts them as available.
            info = psutil.Process(pid).memory_info()
            used -= info.rss - info.shared
    return coarse(used)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def coarse(size: int) -> int:
    return max(0, size) // _GRAIN * _GRAIN
