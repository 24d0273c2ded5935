"""The job steps on this machine, seen and ended with no help from slurmd or the controller."""

import os
import re
import signal
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from llmgw.host.machine import is_alive

BATCH, EXTERN = 0xFFFFFFFB, 0xFFFFFFFC
STARTING = 30.0
"""Seconds for which a step with no process may be one that has yet to start them."""

_SOCKET = re.compile(r".+_(\d+)\.(\d+)(\.\d+)?")


@dataclass(frozen=True)
class Step:
    """One step of a job on this machine, found by its slurmstepd's socket."""

    job: int
    number: int
    pid: int | None
    """Of its slurmstepd. None when that does not answer."""
    working: bool
    """Otherwise its slurmstepd only waits for the controller, which it does for as long as that is away."""

    @property
    def is_batch(self) -> bool:
        return self.number == BATCH


def find(spool: Path | None) -> list[Step] | None:
    """None when it cannot be told."""
    try:
        if spool is not None:
            found = (
                _step(path, m) for path in sorted(spool.iterdir()) if (m := _SOCKET.fullmatch(path.name))
            )
            return [step for step in found if step]
    except OSError:
        pass
    # `slurmstepd infinity` is no step: it keeps Slurm's control group alive.
    processes = psutil.process_iter(["name", "cmdline"])
    daemons = (each.info["cmdline"] or [] for each in processes if each.info["name"] == "slurmstepd")
    return None if any(words and "infinity" not in words for words in daemons) else []


def _step(path: Path, name: re.Match[str]) -> Step | None:
    job, number = int(name[1]), int(name[2])
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(0.5)
            connection.connect(os.fspath(path))
            pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        return Step(job, number, pid, _working(psutil.Process(pid), path.parent, job, number))
    except (ConnectionRefusedError, FileNotFoundError):
        # A crash or a power cut leaves the file behind.
        return None
    except (OSError, psutil.Error):
        return Step(job, number, None, working=True)


def _working(daemon: psutil.Process, spool: Path, job: int, number: int) -> bool:
    if number == BATCH and (spool / f"job{job:05d}" / "slurm_script").exists():
        # It is written before the socket is made, and removed when the job's processes have ended.
        return True
    children = daemon.children()
    if number == EXTERN:
        return any(child.name() != "sleep" for child in children)
    return bool(children) or (number != BATCH and time.time() - daemon.create_time() < STARTING)


def end(steps: list[Step], notice: float) -> None:
    """Sends SIGTERM, and SIGKILL once the jobs have exited or `notice` seconds have passed.

    Their slurmstepd is killed too. It would report the job as ended; Slurm requeues one that is missing.
    """
    seen = _give_notice(steps, notice)
    doomed: set[psutil.Process] = set()
    # Each is stopped before its children are listed, so that none escapes by forking.
    while fresh := (_processes(steps) | _with_children(seen)) - doomed:
        for process in fresh:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        doomed |= fresh
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _give_notice(steps: list[Step], notice: float) -> set[psutil.Process]:
    """Gives the jobs' processes, of which some may have lost their parents by then."""
    # Stopped, it cannot take the exit of a job that has saved its state for the job's end.
    _signal_daemons(steps, signal.SIGSTOP)
    deadline, seen = time.monotonic() + notice, _processes(steps)
    for process in filter(_is_work, seen):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    while any(map(_is_work, seen)) and time.monotonic() < deadline:
        time.sleep(0.1)
        seen = _with_children(seen)
    return seen


def wake(steps: list[Step]) -> None:
    """An agent that was itself ended during `end` has left their slurmstepd stopped."""
    _signal_daemons(steps, signal.SIGCONT)


def _signal_daemons(steps: list[Step], number: signal.Signals) -> None:
    for step in steps:
        if step.is_batch and step.pid:
            with suppress(psutil.Error):
                if (daemon := psutil.Process(step.pid)).name() == "slurmstepd":
                    daemon.send_signal(number)


def _is_work(process: psutil.Process) -> bool:
    """Not so `srun`, which would answer a SIGTERM by killing its tasks."""
    with suppress(psutil.NoSuchProcess):
        return is_alive(process) and process.name() not in ("slurmstepd", "srun")
    return False


def _with_children(processes: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process not in found and process.is_running():
                found |= {process, *process.children(recursive=True)}
    return found


def _processes(steps: list[Step]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    groups: set[Path] = set()
    for step in steps:
        if step.pid:
            with suppress(psutil.NoSuchProcess, OSError):
                daemon = psutil.Process(step.pid)
                found |= {daemon, *daemon.children(recursive=True)}
                # With cgroup v2, the step's group also has the processes that have left their parents.
                lines = Path(f"/proc/{step.pid}/cgroup").read_text()
                if group := re.search(rf"^0::/(.*/job_{step.job}/step_\w+)", lines, re.MULTILINE):
                    groups.add(Path("/sys/fs/cgroup", group[1]))
    for members in (file for group in groups for file in group.rglob("cgroup.procs")):
        with suppress(OSError):
            for pid in members.read_text().split():
                with suppress(psutil.NoSuchProcess):
                    found.add(psutil.Process(int(pid)))
    return found
