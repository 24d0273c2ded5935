"""What the queue's reader asks `squeue`, `sinfo` and `scontrol` for, and their answers as rows.

No job's name or comment is asked for. Each row ends in a word that the caller makes up anew, and the fields that
users or admins word come last, so that such text can spoil no row but its own.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llmgw.slurm import states, syntax

SEPARATOR = "\x1f"
VARIABLES = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
"""Times as numbers, and an array's tasks in full."""


class Asks(NamedTuple):
    """What a job asks for, as `squeue` prints it."""

    nodes: str
    most_nodes: str
    tasks: str
    cpus_per_node: str
    memory: str
    sockets: str
    shares: str
    time_limit: str
    totals: str
    gpus_per_node: str
    gpus_per_job: str
    gpus_per_task: str
    gpus_per_socket: str
    cpus_per_gpu: str
    memory_per_gpu: str
    partitions: str
    required: str
    reservations: str
    features: str


class JobRow(NamedTuple):
    """One job, or all the tasks of an array that have yet to start."""

    number: str
    state: str
    name: str
    array: str
    tasks: str
    leader: str
    """Of a heterogeneous job."""
    priority: str
    eligible: str
    started: str
    ends: str
    batch: str
    requeue: str
    nodes: str
    user: str
    dependency: str
    reason: str
    asks: str
    """The fields of `Asks`, still joined: most jobs share them with many others."""


class NodeRow(NamedTuple):
    """One node in one of its partitions."""

    name: str
    partition: str
    partition_state: str
    state: str
    cpus: str
    memory: str
    memory_in_use: str
    gpus: str
    gpus_in_use: str
    features: str
    reason: str


_JOB_FIELDS = """
    JobID State JobArrayID ArrayJobID ArrayTaskID HetJobID PriorityLong EligibleTime StartTime EndTime BatchFlag
    Requeue NodeList UserName Dependency Reason
    NumNodes MaxNodes NumTasks MinCpus MinMemory Sockets OverSubscribe TimeLimit tres-alloc tres-per-node
    tres-per-job tres-per-task tres-per-socket cpus-per-tres mem-per-tres Partition ReqNodes Reservation Feature
"""
_NODE_FIELDS = """
    NodeList PartitionName Available StateComplete CPUsState Memory AllocMem Gres GresUsed Features Reason
"""


def _format(fields: str, end: str) -> str:
    """A width of 0 cuts nothing off."""
    return "--Format=" + f":0{SEPARATOR},".join(fields.split()) + f":0{SEPARATOR}{end}"


def _rows(text: str, end: str, fields: int) -> Iterator[list[str]]:
    *rows, rest = text.split(f"{SEPARATOR}{end}\n")
    if rest.strip():
        raise ValueError("a row has no end")
    for row in rows:
        if len(values := row.split(SEPARATOR, fields - 1)) < fields:
            raise ValueError("a row lacks fields")
        yield values


def jobs_command(end: str) -> list[str]:
    return ["squeue", "--all", "--noheader", "--noconvert", _format(_JOB_FIELDS, end)]


def jobs(text: str, end: str) -> list[JobRow]:
    return [JobRow(*row) for row in _rows(text, end, len(JobRow._fields))]


def asks(text: str) -> Asks:
    if len(values := text.split(SEPARATOR)) != len(Asks._fields):
        raise ValueError("a job's text has the separator in it")
    return Asks(*values)


def exclusions_command(end: str) -> list[str]:
    """`--Format` has no field for excluded nodes, and `--format` none for most of the others."""
    return ["squeue", "--all", "--noheader", "--states=PENDING", f"--format=%A{SEPARATOR}%x{SEPARATOR}{end}"]


def exclusions(text: str, end: str) -> dict[str, str]:
    return {row[0]: row[1] for row in _rows(text, end, 2)}


def nodes_command(end: str) -> list[str]:
    return ["sinfo", "--all", "--noheader", "--noconvert", "--Node", _format(_NODE_FIELDS, end)]


def nodes(text: str, end: str) -> list[NodeRow]:
    return [NodeRow(*row) for row in _rows(text, end, len(NodeRow._fields))]


def state_of(row: NodeRow) -> states.Node:
    base, *flags = re.findall(r"[A-Z_]+", row.state.upper())
    return states.Node(base, frozenset(flags), "" if row.reason == "none" else row.reason)


@dataclass(frozen=True)
class Reservation:
    """Nodes that are set aside from some time on."""

    name: str
    starts: float
    nodes: frozenset[str]
    binds: bool
    """Its jobs can run only on its nodes."""


def reservations(text: str) -> list[Reservation]:
    """From `scontrol --oneliner show reservation`."""
    pattern = r"^ReservationName=(.+?) StartTime=(\d+) .*? Nodes=(\S*) .*? Flags=(\S*)"
    return [
        Reservation(name, int(starts), frozenset(syntax.hosts(hosts)), not re.search("FLEX|ANY_NODES", flags))
        for name, starts, hosts, flags in re.findall(pattern, text, re.MULTILINE)
    ]


@dataclass(frozen=True)
class Config:
    """The settings of Slurm's that bear on what fits where."""

    kill_wait: int
    counts_memory: bool
    whole_nodes: bool


def config(text: str) -> Config:
    """From `scontrol show config`."""
    found = dict(re.findall(r"^(\w+) *= (\S+)", text, re.MULTILINE))
    return Config(
        kill_wait=int(found.get("KillWait", "")),
        counts_memory="MEMORY" in found.get("SelectTypeParameters", "").upper(),
        whole_nodes=found.get("SelectType") == "select/linear",
    )
