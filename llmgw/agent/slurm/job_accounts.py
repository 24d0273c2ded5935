"""Gives an account to the jobs that were submitted before their users had an association.

slurmctld finds the association of such a job as it starts, and leaves the job's own account as it was. Enforcement
and a partition's list of accounts look at that one, so the job would wait for ever.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from llmgw.agent.slurm import accounting, units
from llmgw.host.programs import attempt, run
from llmgw.proto.slurm_node import DesiredSetup
from llmgw.slurm import conf, site_lines

EVERY = 10.0
PASSING = f"{conf.ACCOUNT}-passing"
"""An account that is there for a moment. Slurm ignores a move to the association that a job already has."""

_NONE = "(null)"
_HELD_BACK = ("PartitionConfig", "InvalidAccount", "AccountNotAllowed", "Job's account not known")
"""Slurm gives these reasons to a job that may otherwise start."""
_AT_ONCE = 500


class _Job(NamedTuple):
    """One that is pending."""

    number: str
    user: str
    account: str
    reason: str


def _pending() -> list[_Job]:
    # Until it is enforced, an account is any text of the user's.
    mark = f"#{secrets.token_hex(6)}"
    fields = f"--format=%A{mark}%u{mark}%a{mark}%r{mark}#"
    rows = run("squeue", "--all", "--noheader", "--states=PENDING", fields).split(f"{mark}#\n")
    return [_Job(*row.split(mark)) for row in rows[:-1]]


def _update(jobs: list[_Job], *changes: str) -> None:
    for start in range(0, len(jobs), _AT_ONCE):
        numbers = ",".join(job.number for job in jobs[start : start + _AT_ONCE])
        # It also fails for a job that has just started, and for one that it did change but that must still wait.
        attempt("scontrol", "update", f"JobId={numbers}", *changes, seconds=120)


def _to_defaults(jobs: Iterable[_Job], defaults: dict[str, str], *changes: str) -> None:
    by_account = defaultdict(list)
    for job in jobs:
        if job.user in defaults:
            by_account[defaults[job.user]].append(job)
    for account, group in by_account.items():
        _update(group, f"Account={account}", *changes)


def before_enforcement(cluster: str) -> None:
    """A job that names no account of its user's gets the default one, as it would if it were submitted now."""
    known = accounting.associations(cluster)
    if strays := [job for job in _pending() if (job.account, job.user) not in known]:
        _to_defaults(strays, accounting.default_accounts())


def free_held_back(cluster: str) -> None:
    """For those that `before_enforcement` cannot reach, such as a job that ran then and was requeued later."""
    jobs = [
        job
        for job in _pending()
        if job.account == PASSING or (job.account == _NONE and job.reason.startswith(_HELD_BACK))
    ]
    defaults = accounting.default_accounts() if jobs else {}
    if jobs := [job for job in jobs if job.user in defaults]:
        accounting.add_to_account(cluster, PASSING, {job.user for job in jobs})
        # So that none starts on the way.
        _update(jobs, f"Account={PASSING}", "StartTime=now+600")
        _to_defaults(jobs, defaults, "StartTime=now")
    accounting.remove_account(cluster, PASSING)


class JobAccounts:
    """Looks for jobs that are held back for want of an account, now and then, on llmgw's own controller."""

    def __init__(self, setup_of: Callable[[], DesiredSetup | None]) -> None:
        self._setup_of = setup_of
        self._due = 0.0

    def keep(self) -> None:
        setup = self._setup_of()
        if not setup or setup.existing or not setup.is_controller or time.monotonic() < self._due:
            return
        layout = setup.layout
        if layout and layout.site and site_lines.needs_associations(layout.site):
            try:
                if units.is_active("slurmctld"):
                    free_held_back(layout.cluster)
            finally:
                self._due = time.monotonic() + EVERY
