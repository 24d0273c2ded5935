"""What a machine is told about Slurm, and what it reports."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.proto.names import Host, NodeId, Sentence
from llmgw.proto.slurm_site import Site, Verdict

Token = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.+-]{1,64}$")]
Amount = Annotated[int, Field(ge=1, lt=2**31)]
KeyNumber = Annotated[int, Field(ge=0, lt=2**62)]
Want = Literal["open", "closed", "ours"]
MOST_TAKEN_IDS = 200
DEFAULT_KILL_WAIT = 30.0
LONGEST_KILL_WAIT = 65533
"""Slurm keeps it in 16 bits, whose two highest values have other meanings."""


class Hardware(Message):
    """A machine's CPUs and memory, from `slurmd -C`. It goes into slurm.conf, so each field is typed."""

    hostname: NodeId
    cpus: Amount
    boards: Amount = 1
    sockets_per_board: Amount = 1
    cores_per_socket: Amount = 1
    threads_per_core: Amount = 1
    memory_mib: Amount
    version: Token
    """Slurm's."""
    cgroups: bool = False
    """Slurm's cgroup plugins work here."""


class Gres(Message):
    """One GPU in gres.conf."""

    minor: int
    gpu_class: str | None = None


class Member(Message):
    """A compute node's line. The last one is kept, so that silence never drops a node and its jobs."""

    name: NodeId
    address: Host
    hardware: Hardware
    gpus: list[Gres] = Field(default_factory=list)


class Layout(Message):
    """All that the configuration files are made from."""

    cluster: Token
    partition: Token
    controller_hostname: NodeId
    controller_address: Host
    members: list[Member]
    pyxis: bool = False
    """Load it. Set only once every machine has it."""
    controller_version: Token | None = None
    """Slurm's. It is in no file."""
    site: Site | None = None
    """A machine whose agent does not know this field is kept from running jobs while it is set."""
    append_output: bool = False
    """This and the rest are set only once every agent knows them, because all must write the same slurm.conf."""
    srun_ports: bool = False
    """srun listens only on the ports that a firewall is told to open."""
    kill_wait: int | None = Field(None, ge=0, le=LONGEST_KILL_WAIT)
    """Seconds between a job's SIGTERM and its SIGKILL. None leaves Slurm's 30."""
    signal_children: bool = False
    """Set only if every machine's Slurm has the setting, because slurmd exits at one that it does not know."""


class Trial(Message):
    """A layout with a site's proposed settings, which a machine is to check and not to apply."""

    id: str
    layout: Layout


class UnixLogin(Message):
    """An account's login and uid on Slurm's machines."""

    login: Annotated[str, StringConstraints(pattern=r"^[a-z_][a-z0-9_.-]{0,31}$")]
    uid: int
    locked: bool = False
    """Its account was removed, or is suspended."""


class UnixUser(UnixLogin):
    """All that a machine needs to make an account's user."""

    name: str = ""
    ssh_keys: list[str] = Field(default_factory=list)


class TakenId(Message):
    """A uid or gid that a user or group of the machine's own has."""

    number: int
    kind: Literal["user", "group"]
    name: Annotated[str, StringConstraints(max_length=256)]


class DesiredUsers(Message):
    """The users that a machine is to have."""

    users: list[UnixUser]
    homes: str
    """The folder that holds each login's home."""
    makes_homes: bool


class DesiredShare(Message):
    """What a machine is to do about the shared path."""

    path: str
    role: Literal["export", "mount", "present"]
    source: str | None = None
    """HOST:PATH, for `mount`. None while it is unknown, which is no reason to unmount."""
    clients: list[Host] = Field(default_factory=list)
    """For `export`."""


class ContainerFiles(Message):
    """What a machine needs to run container jobs."""

    enroot: Blob
    pyxis: Blob
    """Its source."""
    enroot_caps: Blob | None = None
    """The package that lets users import images from registries."""
    shared: str | None = None
    """The shared path, which every container sees."""


class DesiredSetup(Message):
    """One machine's part. It holds the key, so it comes through the agent API and never through Temporal."""

    digest: str
    """Of the rest, without the key. The machine reports it back once it has converged."""
    existing: bool
    """The site's own Slurm: only `name` applies, and nothing is installed or written."""
    name: NodeId | None
    """Its name in Slurm. None for a machine that runs no jobs."""
    is_controller: bool = False
    controller_address: Host | None = None
    """None until the controller has reported."""
    layout: Layout | None = None
    """For every machine, once the controller has reported its hardware. `srun` needs each node's address."""
    trial: Trial | None = None
    munge_key: str = Field("", repr=False)
    """In hexadecimal."""
    key_number: KeyNumber = 0
    """Names `munge_key`. A later key has a higher number."""
    key_in: float = 0
    """Seconds until every machine switches to `munge_key`. It is no part of the digest."""
    shared: DesiredShare | None = None
    users: DesiredUsers | None = None
    """None leaves every user as it is, but for `removed_logins`."""
    removed_logins: list[str] = Field(default_factory=list)
    """Where the site keeps the users: those that llmgw made earlier for these accounts are to be locked."""
    logins_follow_lend: bool = False
    """For a controller that serves models: accounts can log in only while it is lent, as on any node."""
    containers: ContainerFiles | None = None
    reads_queue: bool = False
    """It is the one machine that reports Slurm's queue."""
    own_nodes: list[NodeId] | None = None
    """For that machine in a site's Slurm: which of the nodes there are llmgw's. None means all."""


class DesiredState(Message):
    """Who is to have the node. The store and the ledger keep it in their field `posture`.

    `open`: Slurm, and it starts jobs. `closed`: Slurm, and it starts no more. `ours`: llmgw, once the last
    job has gone.
    """

    want: Want
    number: int
    """Rises with each change. The ledger refuses a lower one than it has seen, so a late one undoes nothing."""
    requeue: bool = False
    """A deadline has passed: requeue the jobs that are left."""
    cancels: bool = True
    """With `requeue`: a job that cannot be requeued is cancelled, rather than left to end."""
    until: float | None = None
    """With `open`: keep out jobs that would run past this."""


class ObservedState(Message):
    """Who has the node, as it sees it. A report carries it in its field `tenancy`."""

    slurm_has_it: bool = False
    """By the ledger."""
    number: int | None = Field(None, ge=-1, lt=2**62)
    """Of the newest desired state in the ledger; -1 before the first."""
    met: int | None = Field(None, ge=-1, lt=2**62)
    """The number of the desired state that held at its last look, if one did."""
    connected: bool = False
    """The controller answers, and has heard from this node's slurmd."""
    state: Sentence = ""
    """Slurm's, such as IDLE+DRAIN."""
    jobs: int | None = Field(None, ge=0, lt=2**31)
    """None when it cannot be told."""
    waiting: Sentence = ""
    """What keeps it from its desired state."""

    @property
    def is_drained(self) -> bool:
        return "DRAIN" in self.state.split("+")

    @property
    def is_down(self) -> bool:
        """Not so a node that is POWERED_DOWN, which Slurm wakes for a job."""
        return "DOWN" in self.state.split("+")


class SlurmReport(Message):
    """Slurm's part of a machine's report: how far it has met its setup, and who has the node."""

    applied: Annotated[str, StringConstraints(max_length=64)] | None = None
    """The digest of the setup that it last met in full. Empty once it has left; None while it is half way."""
    tried: Annotated[str, StringConstraints(max_length=64)] | None = None
    """The digest of the setup that `error` is about."""
    error: Sentence = ""
    key_number: KeyNumber | None = None
    """Of the munge key in its setup. An agent of 0.1.0 reports none."""
    packaging: Literal["deb", "rpm"] | None = None
    hardware: Hardware | None = None
    daemons: dict[Token, Token] = Field(default_factory=dict, max_length=16)
    """systemd's state of each that should run here."""
    shared: Literal["exported", "mounted", "missing"] | None = None
    users: int | None = None
    accounts: list[UnixLogin] | None = Field(None, max_length=30_000)
    """Those of its setup, for a restored store to compare with its own. Otherwise they are not stored."""
    uid_clashes: list[TakenId] = Field(default_factory=list, max_length=MOST_TAKEN_IDS)
    """Those who have the uid of an account of its setup. That account's jobs would run as them."""
    local_ids: list[TakenId] = Field(default_factory=list, max_length=MOST_TAKEN_IDS)
    """The lowest in its own files that an account could be given."""
    postponed: bool = False
    """All that `error` says is that Slurm still runs on its earlier files, with which jobs can start here."""
    notes: list[Sentence] = Field(default_factory=list, max_length=20)
    """What was left alone and why, such as an account whose login a system user has."""
    containers: bool = False
    """It has enroot, and pyxis built for the Slurm that it has now."""
    verdict: Verdict | None = None
    """On the last trial."""
    tenancy: ObservedState | None = None
