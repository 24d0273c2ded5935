"""Copies a job's output before a requeue, where Slurm would let the job's next run erase it."""

import logging
import os
import pwd
import re
import stat
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from llmgw.agent.slurm.steps import Step

log = logging.getLogger(__name__)

COPY_SECONDS = 20
"""How long a requeue waits for the copies. A longer one goes on while the job waits for its next run."""

_SYSTEM = ("/proc/", "/sys/", "/var/log/")
"""slurmstepd also has its control groups and Slurm's own log open."""

# $1 is the file, $2 its copy and $3 the job's slurmstepd. `set -C` never writes over a file.
# With no room for a copy, the file is renamed, which needs none.
_COPY = """
test -f "$1" && test -w "$1" && test -s "$1" && test ! -e "$2" || exit 0
set -C; umask 077
cat -- "$1" >"$2" || exec mv -f -- "$1" "$2"
test -z "$3" || tail -c "+$(($(wc -c <"$2") + 1))" -f -s 0.2 --pid="$3" -- "$1" >>"$2" 2>/dev/null &
"""


@dataclass(frozen=True)
class Run:
    """One run of a batch job."""

    job: int
    uid: int
    gid: int
    started: str
    files: frozenset[Path]


def _files_of(process: psutil.Process, is_task: bool) -> set[Path]:
    """srun writes a step's output itself, and slurmstepd does where each task has a file of its own."""
    found = set()
    # Not psutil's list, which looks at each file as root. A home on NFS refuses that.
    with suppress(psutil.Error, OSError):
        is_slurms = process.name() in ("srun", "slurmstepd")
        for link in Path(f"/proc/{process.pid}/fd").iterdir() if is_slurms or is_task else ():
            with suppress(OSError):
                if (is_slurms or link.name in ("1", "2")) and link.lstat().st_mode & stat.S_IWUSR:
                    found.add(link.readlink())
    return {path for path in found if path.is_absolute() and not str(path).startswith(_SYSTEM)}


def _run_here(step: Step) -> Run | None:
    if step.pid is None or not step.working:
        return None
    with suppress(psutil.Error):
        daemon = psutil.Process(step.pid)
        if tasks := daemon.children():
            family = [daemon, *daemon.children(recursive=True)]
            found = {path for process in family for path in _files_of(process, process in tasks)}
            uid, gid = tasks[0].uids().real, tasks[0].gids().real
            started = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(daemon.create_time()))
            return Run(step.job, uid, gid, started, frozenset(found))
    return None


def runs_here(steps: Iterable[Step]) -> list[Run]:
    """What can be told with no controller."""
    runs: dict[tuple[int, int], Run] = {}
    for run in filter(None, map(_run_here, steps)):
        first = runs.get((run.job, run.uid), run)
        runs[run.job, run.uid] = replace(first, files=first.files | run.files)
    return list(runs.values())


def _groups(run: Run) -> list[int]:
    try:
        return os.getgrouplist(pwd.getpwuid(run.uid).pw_name, run.gid)
    except KeyError:
        return []


def _copy(run: Run, path: Path, daemon: int | None) -> None:
    """As the job's user, who chose the path: root may have no rights there, and must lend the user none."""
    copy = f"{path}.requeued-{run.job}-{re.sub(r'[^0-9T]', '', run.started)}"
    try:
        done = subprocess.run(
            ["/bin/sh", "-c", _COPY, "sh", str(path), copy, str(daemon or "")],
            user=run.uid,
            group=run.gid,
            extra_groups=_groups(run),
            env={"PATH": os.defpath},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=False,
        )
        failure = "its user cannot write in that folder" if done.returncode else None
    except OSError as error:
        failure = error.strerror
    if failure:
        log.warning("cannot keep the output of job %d as %r: %s", run.job, copy, failure)


def keep(runs: Iterable[Run], steps: list[Step]) -> None:
    """Each copy also gets what the job writes between the requeue and its end on this node."""

    def copy_all(run: Run) -> None:
        own = sorted((step for step in steps if step.job == run.job), key=lambda step: not step.is_batch)
        # `srun --output` makes files that the controller does not know.
        seen = {path for here in runs_here(own) if here.uid == run.uid for path in here.files}
        for path in sorted(run.files | seen):
            _copy(run, path, own[0].pid if own else None)

    # In threads, because a file system that hangs must not hold up the deadline.
    threads = [threading.Thread(target=copy_all, args=[run], daemon=True) for run in runs]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + COPY_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
