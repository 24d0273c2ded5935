"""Ending all of an engine's processes, also when its runner was killed."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from llmgw.proto.runner import RunnerStatus
from llmgw.util.errors import Unavailable
from llmgw.util.linux import prctl

MARK = "LLMGW_ENGINE_OF"
_PR_SET_CHILD_SUBREAPER = 36
KILL_TIMEOUT = 30.0
SAME_START = 1.5
"""Creation times rest on the boot time, which the kernel gives in whole seconds and may round either way."""


def members(group: int) -> list[int]:
    """The processes of `group` that may still hold memory."""
    found = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == group and _runs(psutil.Process(pid)):
                found.append(pid)
    return found


def _runs(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie once its first thread has gone, while others may run on.
        alive = process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return alive and process.is_running()
    except psutil.NoSuchProcess:
        return False


def _stuck(pid: int) -> Unavailable:
    return Unavailable(
        f"the engine's process {pid} has survived SIGKILL for {KILL_TIMEOUT:g} s; "
        "it is probably stuck in a driver, and the machine may need a reboot"
    )


def mark_of(folder: Path) -> dict[str, str]:
    """For the engine's environment. It finds workers that have left the group, once their runner is gone too."""
    # Without the second, the setproctitle that vLLM and SGLang call overwrites /proc/PID/environ.
    return {MARK: str(folder.resolve()), "SPT_NOENV": "1"}


def adopt_orphans() -> None:
    """From here on, whatever this process starts stays among its descendants."""
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_strays(folder: Path, *, descendants: bool = False) -> None:
    """Blocks until nothing with `folder`'s mark is left. Raises `Unavailable` if something stays."""
    mark = os.fsencode(f"\0{MARK}={folder.resolve()}\0")
    deadline, left = time.monotonic() + KILL_TIMEOUT, set[psutil.Process]()
    while True:
        # Added to, since a dying process loses its environment before it gives up its GPU.
        left.update(psutil.Process().children(recursive=True) if descendants else ())
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if mark in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                    left.add(psutil.Process(pid))
        if not (left := set(filter(_runs, left))):
            return
        if time.monotonic() > deadline:
            raise _stuck(left.pop().pid)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def kill_group(group: int) -> None:
    """Blocks until the group is gone. Raises `Unavailable` if it stays."""
    deadline = time.monotonic() + KILL_TIMEOUT
    while left := members(group):
        if time.monotonic() > deadline:
            raise _stuck(left[0])
        try:
            os.killpg(group, signal.SIGKILL)
        except ProcessLookupError:
            return
        except PermissionError:
            raise Unavailable(f"the engine's process {left[0]} belongs to another user; end it") from None
        time.sleep(0.01)


def kill_leftover(status: RunnerStatus) -> None:
    """Kills what is left of the engine that a dead runner's `status` names, and never a stranger."""
    if status.pid is None or status.pid <= 1 or status.started is None:
        return
    try:
        # A pid is not given out again while its group has members, so another owner means that none is left.
        ours = abs(psutil.Process(status.pid).create_time() - status.started) < SAME_START
    except psutil.NoSuchProcess:
        ours = status.started >= psutil.boot_time() and _in_session(status.pid, status.session)
    if ours:
        kill_group(status.pid)


def _in_session(group: int, session: int | None) -> bool:
    """Workers outlive a crashed engine, but a daemon that forked twice also leaves a leaderless group."""
    for pid in members(group):
        with suppress(ProcessLookupError):
            return session is None or os.getsid(pid) == session
    return False
