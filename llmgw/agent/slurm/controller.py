"""What one node asks of Slurm's controller, and tells it, about itself."""

import socket
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

from llmgw.agent.slurm.commands import Commands, parsed
from llmgw.agent.slurm.output import Run
from llmgw.slurm import listings, states
from llmgw.slurm.states import Job, Node
from llmgw.util.errors import Refused

_CANNOT_BE_REQUEUED = ("Only batch jobs", "presently disabled")
_GONE = ("Invalid job id", "already finished", "already complet", "pending execution")


class Controller:
    """Asks Slurm's controller about this one node, and raises as `Commands` does."""

    def __init__(self, name: str, address: str | None, patience: float) -> None:
        self._name = name
        self._run = Commands(address, patience).run

    def node(self) -> Node | None:
        """None when the controller has no node of this name."""
        text = self._run(
            "scontrol", "--all", "show", "node", self._name, ignoring=[f"{self._name} not found"]
        )
        return parsed(states.parse_node, text) if text else None

    @cached_property
    def _config(self) -> str:
        return self._run("scontrol", "show", "config")

    def kill_wait(self) -> int:
        return parsed(listings.config, self._config).kill_wait

    def spool(self) -> Path:
        hostname = socket.gethostname().partition(".")[0]
        return Path(parsed(lambda config: states.parse_spool(config, self._name, hostname), self._config))

    def _queue(self, *filters: str) -> list[Job]:
        command = ("squeue", "--all", "--noheader", f"--format={states.JOB_FORMAT}", *filters)
        return parsed(states.parse_jobs, self._run(*command, ignoring=_GONE))

    def jobs(self) -> list[Job]:
        return self._queue(f"--nodelist={self._name}")

    def drain(self, why: str) -> None:
        self._run("scontrol", "update", f"NodeName={self._name}", "State=DRAIN", f"Reason={states.OWN} {why}")

    def resume(self) -> None:
        # Resuming a node that somebody has just resumed is an error.
        command = ("scontrol", "update", f"NodeName={self._name}", "State=RESUME")
        self._run(*command, ignoring=["Invalid node state"])

    def suspend_time(self) -> int | None:
        """The seconds after which power saving may switch off an idle node, if the site uses it."""
        if not states.saves_power(self._config):
            return None
        return states.suspend_time(self._config, self._run("scontrol", "--all", "show", "partition"))

    def restart_idle_time(self, node: Node) -> None:
        """Slurm counts it from the last job or resume. A node that is out of service is put back as it was."""
        update = ("scontrol", "update", f"NodeName={self._name}")
        # Only an operator's DOWN is put back. Slurm repeats its own, and would end a job that came meanwhile.
        out = ["DOWN"] if node.base == "DOWN" and node.out_because == "other" else []
        out += sorted(node.flags & {"DRAIN", "FAIL"})
        if not out:
            self._run(*update, "State=IDLE", ignoring=["Invalid node state"])
            return
        # A reservation keeps jobs out for the moment in between. Where the site's accounting refuses one,
        # Slurm still waits to hear from slurmd before it uses the node.
        name = states.reservation_name(self._name, 0)
        with suppress(Refused):
            self._create_reservation(name, "now")
        self.resume()
        for state in out:
            self._run(*update, f"State={state}", f"Reason={node.reason or f'{states.OWN} not lent to Slurm'}")
        with suppress(Refused):
            self._run("scontrol", "delete", f"ReservationName={name}")

    def appends_output(self) -> bool:
        return states.appends_output(self._config)

    def run_of(self, job: Job) -> Run | None:
        """None for a job that a requeue would not start again."""
        # Only numbers and times, since a job's name or comment could imitate any field of `scontrol show job`.
        fields = "--Format=JobID:24,BatchFlag:4,Requeue:4,UserID:16,GroupID:16,StartTime:24"
        rows = self._run("squeue", "--all", "--noheader", f"--jobs={job.whole}", fields, ignoring=_GONE)
        for row in map(str.split, rows.splitlines()):
            if len(row) == 6 and row[0] == str(job.number) and "0" not in row[1:3]:
                shown = self._run("scontrol", "--all", "show", "job", job.name, ignoring=_GONE)
                files = frozenset(map(Path, states.output_files(shown)))
                return Run(job.number, parsed(int, row[3]), parsed(int, row[4]), row[5], files)
        return None

    def requeue(self, job: Job) -> Literal["requeued", "impossible", "gone"]:
        """Slurm sends the job SIGTERM, and SIGKILL after `KillWait`. An earlier signal would end it for good."""
        try:
            # Without `Incomplete`, a job that has ended since it was listed would run a second time.
            self._run("scontrol", "requeue", "Incomplete", job.whole)
        except Refused as error:
            if any(words in str(error) for words in _GONE):
                return "gone"
            if any(words in str(error) for words in _CANNOT_BE_REQUEUED):
                return "impossible"
            raise
        return "requeued"

    def cancel(self, job: Job) -> None:
        self._run("scancel", job.whole, ignoring=_GONE)

    def release(self, number: int) -> None:
        """Slurm holds a job whose prolog has failed, unless `nohold_on_prolog_fail` is set."""
        for job in self._queue(f"--jobs={number}"):
            if job.number == number and job.held_by_failed_launch:
                self._run("scontrol", "release", job.name, ignoring=_GONE)

    def reserve(self, start: float | None) -> None:
        """Leaves the node with one reservation of llmgw's, from `start` on, or with none."""
        present = states.own_reservations(self._run("scontrol", "show", "reservation"), self._name)
        wanted = None if start is None else states.reservation_name(self._name, start)
        if start is not None and wanted not in present:
            begins = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(start)) if start > time.time() else "now"
            self._create_reservation(states.reservation_name(self._name, start), begins)
        for name in sorted(present - {wanted}):
            self._run("scontrol", "delete", f"ReservationName={name}")

    def _create_reservation(self, name: str, begins: str) -> None:
        self._run(
            *("scontrol", "create", "reservation", f"ReservationName={name}", f"Nodes={self._name}"),
            *(f"StartTime={begins}", "Duration=UNLIMITED", "Users=root", "Flags=IGNORE_JOBS,OVERLAP"),
        )
