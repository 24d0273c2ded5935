"""Slurm's settings, and the admin API's bodies for it."""

import re
from datetime import time
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StringConstraints

from llmgw.proto.accounts import UIDS
from llmgw.proto.address import Address
from llmgw.proto.base import Message
from llmgw.proto.calls import Ref
from llmgw.proto.insight import Move
from llmgw.proto.names import NodeId
from llmgw.proto.slurm_auto import DEFAULT_NOTICE, AutoSettings, AutoStatus
from llmgw.proto.slurm_node import ContainerFiles
from llmgw.proto.slurm_site import LONGEST_FILE, Proposal, SiteFile
from llmgw.proto.units import Duration
from llmgw.proto.views import Body

OWNER = "slurm"
Phase = Literal["llmgw", "lending", "lent", "reclaiming"]


def handover_ref(node: str) -> Ref:
    return Ref(id=f"slurm/{node}", kind="SlurmHandover", subject=node)


def schedule_ref(name: str) -> Ref:
    return Ref(id=f"schedule/{name}", kind="SlurmSchedule", subject=name)


def _check_word(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", text):
        raise ValueError(
            f"{text[:80]!r} will not do for Slurm: use up to 40 lower-case letters, digits and underscores"
        )
    return text


def _check_path(text: str) -> str:
    """It reaches exports, mount units and Slurm's files, which each quote differently."""
    path = text.rstrip("/")
    if not re.fullmatch(r"(/[A-Za-z0-9_][A-Za-z0-9_.+-]*){1,16}", path):
        raise ValueError(
            f"{text[:80]!r} is not a plain absolute path: use letters, digits, dots, dashes and underscores"
        )
    return path


def _check_mount_point(text: str) -> str:
    path = _check_path(text)
    system = ("bin", "boot", "dev", "etc", "lib", "lib64", "proc", "root", "run", "sbin", "sys", "usr")
    if (
        path.split("/")[1] in system
        or path in ("/opt", "/tmp", "/var", "/var/lib")
        or "llmgw" in path.split("/")[2:4]
    ):
        raise ValueError(f"{path} belongs to the system; share a folder of its own, such as /shared")
    return path


def _check_nfs(text: str) -> str:
    host, colon, path = text.partition(":/")
    if not colon or not host or Address.parse(host, 2049).port != 2049:
        raise ValueError(f"{text[:80]!r} is not HOST:/PATH")
    return f"{host}:{_check_path('/' + path) if path else '/'}"


Word = Annotated[str, AfterValidator(_check_word)]
ScheduleName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
Nodes = Annotated[list[NodeId], Field(max_length=10_000)]


class Shared(Body):
    """A path that all machines see: exported by a node, mounted from the site's NFS, or there already."""

    path: Annotated[str, AfterValidator(_check_mount_point)]
    server: NodeId | None = None
    nfs: Annotated[str, AfterValidator(_check_nfs)] | None = None


class SlurmSettings(Message):
    """How Slurm is set up, as operators have asked, and how far changes that concern all machines have got."""

    controller: str | None = None
    """None while Slurm is off."""
    disabling: bool = False
    existing: bool = False
    all_nodes: bool = False
    excluded: list[str] = Field(default_factory=list)
    """Taken out of `all_nodes`."""
    names: dict[str, str] = Field(default_factory=dict)
    """What an existing Slurm calls the nodes, where that differs."""
    cluster: str = "llmgw"
    partition: str = "batch"
    shared: Shared | None = None
    users: Literal["llmgw", "site"] = "site"
    made_users: bool = False
    """`users` was `llmgw` at some earlier time, so accounts may still have homes."""
    uids: tuple[int, int] = (UIDS[0], UIDS[-1])
    """The first and the last that new accounts get."""
    controller_logins: bool = False
    """Accounts can always log in to the controller, even if it serves models."""
    containers: bool = False
    digests: dict[str, str] = Field(default_factory=dict)
    container_files: dict[str, ContainerFiles] = Field(default_factory=dict)
    """By platform and kind of package."""
    containers_error: str = ""
    containers_error_passes: bool = False
    """The download failed for a reason that waiting may mend."""
    pyxis_loaded: bool = False
    key_number: int = 0
    """Of the munge key, which is derived from it and the cluster's secret."""
    key_from: float = 0
    """When the machines switch to that key."""
    key_due: bool = False
    """A machine that has the key has left."""
    site: SiteFile | None = None
    """The site's own settings that are in force."""
    site_proposal: Proposal | None = None
    site_refusal: str = ""
    """Why the operator's last command has not changed `site`."""
    added: list[str] = Field(default_factory=list)
    """The nodes that the operator's last command has added. It fails if one of them cannot join."""
    auto: AutoSettings | None = None
    """None unless nodes are lent by demand."""


class EnableRequest(Body):
    """How Slurm is to be set up, or which existing one to join."""

    controller: NodeId
    nodes: Nodes = Field(default_factory=list)
    all_nodes: bool = False
    existing: bool = False
    names: dict[NodeId, NodeId] = Field(default_factory=dict)
    cluster: Word | None = None
    partition: Word | None = None


class MembersRequest(Body):
    """The nodes to add to Slurm, and those to take out."""

    add: Nodes = Field(default_factory=list)
    remove: Nodes = Field(default_factory=list)
    names: dict[NodeId, NodeId] = Field(default_factory=dict)


class SharedRequest(Body):
    """The path that Slurm's machines are to share, or none."""

    shared: Shared | None


class UsersRequest(Body):
    """Who is to keep the Linux users of Slurm's machines."""

    users: Literal["llmgw", "site"]
    controller_logins: bool = False


class ContainersRequest(Body):
    """Whether jobs may run in containers."""

    on: bool
    digests: dict[str, str] = Field(default_factory=dict, max_length=16)


def _check_notice(seconds: float) -> float:
    if not 1 <= seconds <= 3600:
        raise ValueError("give between 1s and 1h")
    return seconds


class AutoOn(Body):
    """The terms on which nodes are to follow demand."""

    nodes: Annotated[Nodes, Field(min_length=1)] | None = None
    spare_gpus: int | None = Field(None, ge=0, le=100_000)
    notice: Annotated[Duration, AfterValidator(_check_notice)] = DEFAULT_NOTICE
    cancel_jobs: bool = False


class ConfigRequest(Body):
    """The site's own lines of slurm.conf."""

    text: str = Field(max_length=LONGEST_FILE)


class ReclaimRequest(Body):
    """The nodes to take back from Slurm."""

    nodes: Nodes = Field(min_length=1)
    deadline: Duration | None = None
    reason: str = Field("", max_length=500)


class LendRequest(ReclaimRequest):
    """The nodes to lend to Slurm, and what that may cost the models."""

    force: bool = False
    grace: Duration | None = None
    dry_run: bool = False


class Started(Message):
    """The operations that a command has set going."""

    operations: list[str]


class Lending(Started):
    """Which nodes a lend takes, and what moves for it."""

    lent: list[str]
    refused: dict[str, str]
    """Why each of the others is not."""
    deadline: float | None = None
    moves: list[Move] = Field(default_factory=list)


class Window(Message):
    """A weekly span of time, by the wall clock of a zone."""

    days: list[int] = Field(min_length=1, max_length=7)
    """On which it opens; Monday is 0."""
    opens: time
    closes: time
    """On the next day, unless it is after `opens`."""
    zone: str


class ScheduleRequest(Body):
    """A weekly window in which nodes are lent."""

    name: ScheduleName
    nodes: Nodes = Field(min_length=1)
    days: str = Field(max_length=200)
    opens: str = Field(max_length=20)
    closes: str = Field(max_length=20)
    zone: str = Field(max_length=100)
    lead: Duration = 600.0
    """How long before the window's end the jobs must be gone, for the models to load."""
    grace: Duration | None = None
    force: bool = False


class ScheduleView(Message):
    """A schedule as operators see it."""

    name: str
    nodes: list[str]
    days: str
    opens: str
    closes: str
    zone: str
    lead: float
    is_open: bool
    next_edge: float
    detail: str
    stops: dict[str, str] = Field(default_factory=dict)
    """What a window would do to each model that it harms, as the fleet is now. Only from `set`."""
    refused: dict[str, str] = Field(default_factory=dict)


class MachineStatus(Message):
    """One machine's daemons, shared path, users and containers, by its last report."""

    node: str
    detail: str
    daemons: dict[str, str]
    shared: str | None
    users: int | None
    containers: bool
    error: str
    notes: list[str]


class NodeStatus(MachineStatus):
    """A machine that runs jobs, with its phase."""

    phase: Phase | Literal["unknown"]
    stops_by: float | None
    """While lending, when replicas with nowhere to go are stopped; while reclaiming, when jobs are requeued."""
    connected: bool
    replicas: int
    jobs: int | None
    slurm_state: str


class SlurmStatus(Message):
    """What `llmgw ctl slurm status` shows."""

    enabled: bool
    controller: str | None
    existing: bool
    cluster: str
    partition: str
    shared: Shared | None
    users: str
    waiting: list[str]
    containers: Literal["off", "installing", "ready"]
    detail: str
    key_waits_for: dict[str, str] = Field(default_factory=dict)
    """A machine has left with the munge key. These hold up its change, each for the reason given."""
    incompatible: dict[str, str] = Field(default_factory=dict)
    """The nodes that cannot work with the controller, and why."""
    unconfined_by: list[str] = Field(default_factory=list)
    """The nodes without cgroups. While there is one, no job on any node is confined."""
    pending_jobs: int | None = None
    """None while the queue is unread."""
    pending_gpus: int | None = None
    """What those of them that wait only for nodes ask for."""
    auto: AutoStatus | None = None
    nodes: list[NodeStatus]
    machines: list[MachineStatus]
    """The controller and the file server, where they run no jobs."""
