"""Reading what Slurm's commands print about one node."""

import re
from dataclasses import dataclass
from typing import Literal

OWN = "llmgw:"
"""Starts every reason that llmgw gives for a drain."""

JOB_FORMAT = "%A|%i|%T|%r"

_OUTAGES = ("Not responding", "Node unexpectedly rebooted")
_APPENDED = re.compile(
    r" : (?:Not responding|Node unexpectedly rebooted|reboot issued|reboot timed out|ResumeTimeout reached"
    r"|(?:Low |gres/)(?:(?! : ).)*)(?= : |$)"
)
"""What Slurm adds to the reason of a node that is out already. "reboot complete" is not among these, since it
follows only a reboot after which an operator wants the node down."""

Cause = Literal["llmgw", "outage", "prolog", "other"]


@dataclass(frozen=True)
class Node:
    """A node as `scontrol show node` describes it."""

    base: str
    flags: frozenset[str] = frozenset()
    reason: str = ""
    cpus_in_use: int = 0
    registered: bool = True

    @property
    def responds(self) -> bool:
        """False also for a moment after each resume."""
        return self.registered and "NOT_RESPONDING" not in self.flags and self.base != "UNKNOWN"

    @property
    def drained(self) -> bool:
        return bool(self.flags & {"DRAIN", "FAIL"})

    @property
    def busy(self) -> bool:
        """Suspended jobs do not show here."""
        return self.base in ("ALLOCATED", "MIXED") or "COMPLETING" in self.flags or self.cpus_in_use > 0

    @property
    def out_because(self) -> Cause | None:
        """None while it takes jobs."""
        if not self.drained and self.base not in ("DOWN", "FUTURE"):
            return None
        # A resume would call off the reboot that an operator asked for.
        if any(flag.startswith("REBOOT") for flag in self.flags):
            return "other"
        first = _APPENDED.sub("", self.reason)
        if first.startswith(OWN) and " : " not in first:
            return "llmgw"
        if not self.drained and first in _OUTAGES:
            return "outage"
        return "prolog" if first == "Prolog error" else "other"

    def shown(self, silent: bool) -> str:
        """Without the flags that come and go by the second."""
        lasting = self.flags - {"NOT_RESPONDING", "COMPLETING", "PLANNED"}
        return "+".join([self.base, *sorted(lasting), *(["NOT_RESPONDING"] if silent else [])])


@dataclass(frozen=True)
class Job:
    """A job as `squeue` lists it."""

    number: int
    """As in a step's socket and the prolog's environment."""
    name: str
    """For commands, such as 12_3. One task of an array has the array's number, which would name them all."""
    state: str
    reason: str = ""

    @property
    def whole(self) -> str:
        """Slurm requeues a heterogeneous job only as a whole, and calls 12+1 an invalid id."""
        return self.name.partition("+")[0]

    @property
    def held_by_failed_launch(self) -> bool:
        return self.state == "PENDING" and self.reason.replace("_", " ") == "launch failed requeued held"


def _first(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text, re.MULTILINE)
    return found[1] if found else None


def parse_node(text: str) -> Node:
    """From `scontrol show node NAME`. Raises `ValueError`, since a guess could read a busy node as idle."""
    state, cpus = _first(r"^ +State=([A-Z]\S*)", text), _first(r"^ +CPUAlloc=(\d+)", text)
    if state is None or cpus is None:
        raise ValueError("no node's state")
    base, *flags = re.findall(r"[A-Z_]+", state)
    if "*" in state:  # Before Slurm 21.08
        flags.append("NOT_RESPONDING")
    reason = re.sub(r" \[[^\[\]]*@[^\[\]]*\]$", "", (_first(r"^ +Reason=(.*)", text) or "").rstrip())
    started = _first(r"\bSlurmdStartTime=(\S+)", text)
    return Node(base, frozenset(flags), reason, int(cpus), started not in (None, "None", "Unknown"))


def parse_jobs(text: str) -> list[Job]:
    """From `squeue --noheader` with `JOB_FORMAT`. Raises `ValueError`."""
    jobs = []
    for line in text.splitlines():
        number, name, state, reason = line.strip().split("|", 3)
        jobs.append(Job(int(number), name, state, reason))
    return jobs


def parse_spool(config: str, node: str, hostname: str) -> str:
    """slurmd's spool directory, from `scontrol show config`. Raises `ValueError`."""
    if not (path := _first(r"^SlurmdSpoolDir *= (/.*)", config)):
        raise ValueError("no SlurmdSpoolDir")
    return path.rstrip().replace("%n", node).replace("%h", hostname)


def appends_output(config: str) -> bool:
    """From `scontrol show config`."""
    return _first(r"^JobFileAppend *= (\S+)", config) in ("1", "Yes", "yes")


def output_files(job: str) -> set[str]:
    """From `scontrol show job`."""
    return set(re.findall(r"^ +Std(?:Out|Err)=(/.*?) *$", job, re.MULTILINE))


def saves_power(config: str) -> bool:
    """From `scontrol show config`."""
    return _first(r"^SuspendProgram *= (\S+)", config) not in (None, "(null)")


def suspend_time(config: str, partitions: str) -> int | None:
    """The shortest time after which an idle node is switched off, from `scontrol show config` and `partition`."""
    times = re.findall(r"^SuspendTime *= (\d+)", config, re.MULTILINE)
    times += re.findall(r"\bSuspendTime=(\d+)", partitions)
    # Older releases print "never" as the largest 32-bit numbers.
    return min((seconds for seconds in map(int, times) if seconds < 2**31), default=None)


def reservation_name(node: str, start: float) -> str:
    """With its start in the name, a new one can stand before the old one goes."""
    return f"llmgw-{node}-{int(start)}"


def own_reservations(text: str, node: str) -> set[str]:
    """From `scontrol show reservation`."""
    return set(re.findall(rf"^ReservationName=(llmgw-{re.escape(node)}-\d+) ", text, re.MULTILINE))
