"""Where accounts may log in: on a controller that serves no model, and on a node while it is lent.

Only the users that llmgw made are concerned, so never root or a user of the site's.
"""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from llmgw.agent.ledger import Ledger
from llmgw.agent.slurm import user_files, users
from llmgw.proto.slurm_node import DesiredSetup
from llmgw.util.errors import LlmgwError

TERM_SECONDS = 3
_KILL_ROUNDS = 20
_JOBS_GROUP = re.compile(r":/(system\.slice/[^/]*slurmstepd\.scope|slurm[^/]*/uid_\d+)/job_")


class Access:
    """Lets accounts log in to this machine only while Slurm has it, and ends what they leave running."""

    def __init__(self, data_dir: Path, setup_of: Callable[[], DesiredSetup | None]) -> None:
        self._ledger = Ledger(data_dir)
        self._setup_of = setup_of
        self._turn = threading.Lock()
        self._kept: tuple[bool, int] | None = None

    def is_open(self) -> bool:
        """A take-back closes it together with the gate for jobs, so users can reach a job to its end."""
        setup = self._setup_of()
        if setup and setup.is_controller and not setup.logins_follow_lend:
            return True
        try:
            lease = self._ledger.read().slurm
        except (LlmgwError, OSError):
            return False
        return lease.has_node and (lease.admits or lease.posture.want != "ours")

    def keep(self) -> None:
        if os.geteuid() != 0:
            return
        with self._turn:
            now = (self.is_open(), (user_files.ETC / "shadow").stat().st_mtime_ns)
            if now != self._kept:
                users.allow_logins(now[0])
                if removed := users.removed_uids():
                    _end_processes(lambda: [each for each in _processes(removed) if not _is_of_a_job(each)])
                self._kept = now

    def clear(self) -> None:
        """Ends the accounts' sessions and whatever they left running. Call it once the last job has gone."""
        if os.geteuid() != 0 or self.is_open():
            return
        # A full disk must not hold up a take-back. `keep` is called again, and its error is logged then.
        with suppress(LlmgwError, OSError):
            self.keep()
        if uids := set(users.uids().values()):
            _end_processes(lambda: _processes(uids))


def _processes(uids: set[int]) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["uids", "status"])
        if process.info["uids"]
        and process.info["uids"].real in uids
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def _is_of_a_job(process: psutil.Process) -> bool:
    with suppress(psutil.Error, OSError):
        # A process that has left its parents is still in its job's control group, where Slurm uses those.
        if _JOBS_GROUP.search(Path(f"/proc/{process.pid}/cgroup").read_text()):
            return True
        return any(each.name() == "slurmstepd" and each.uids().real == 0 for each in process.parents())
    # It is changing or has ended, and a job must not be taken for a session.
    return True


def _end_processes(find: Callable[[], list[psutil.Process]]) -> None:
    found = find()
    for process in found:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    psutil.wait_procs(found, TERM_SECONDS)
    # Bounded, because a process that waits for a dead file server cannot be ended.
    for _ in range(_KILL_ROUNDS):
        if not (found := find()):
            return
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(found, 0.1)
