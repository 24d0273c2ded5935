"""`node upgrade`: what is asked for, how far it has got, and what its workflow's activities exchange."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref, Seen
from llmgw.proto.files import Blob
from llmgw.proto.names import NodeId
from llmgw.proto.views import Body, OperationState

UPGRADE = Ref(id="upgrade", kind="UpgradeNodes")

ReleaseName = Annotated[str, StringConstraints(pattern=r"^[0-9A-Za-z][0-9A-Za-z.+_-]{0,99}$")]
Stage = Literal["waiting", "copying", "copied", "trying", "upgraded", "current", "skipped", "failed"]


class UpgradeRequest(Body):
    nodes: list[NodeId] = Field(default_factory=list, max_length=10_000)
    all: bool = False
    releases: str | None = Field(None, min_length=1, max_length=4096)
    """A folder on the server, or a URL. Left out, the server builds the bundle from itself."""
    dry_run: bool = False

    @model_validator(mode="after")
    def _names_or_all(self) -> Self:
        if bool(self.nodes) == self.all:
            raise ValueError("name the nodes or give --all, and not both")
        return self


class Release(Message):
    name: ReleaseName
    blob: Blob
    unpacked_size: int = Field(ge=0)


class Stop(Message):
    """One node's place in the roll."""

    node: str
    rack: str | None
    platform: str
    was: str
    """Its release before."""
    state: Stage = "waiting"
    detail: str = ""


class Attempt(Message):
    """The one node that is trying the release, as the server follows it."""

    id: str
    node: str
    number: int
    gpus: int
    healthy: bool
    """With `gpus`, what the old agent saw. The new one must see no less."""
    engines: dict[str, str] = Field(default_factory=dict)
    """The replicas that were ready there, and their models."""
    slurm_works: bool = False
    began_at: float = 0.0
    looked_at: float
    watched: float = 0.0
    """Seconds, without those for which the control plane was down."""
    interrupted: bool = False
    heard_at: float | None = None
    """When the new agent's first report was seen."""
    complaint: str = ""


class Roll(Message):
    """The stored intent, and all of its progress: a workflow that starts afresh goes on from here."""

    run: str
    named: bool
    source: str | None = None
    """`--releases`. A URL may hold a password, so it enters no history, and is dropped at the end."""
    releases: dict[str, Release] = Field(default_factory=dict)
    """By platform."""
    stops: list[Stop]
    batch: int = 0
    attempt: Attempt | None = None
    cancelled_by: str | None = None
    failure: str | None = None


class NodeUpgrade(Stop):
    to: str | None = None
    """None until the bundle for its platform is built."""


class UpgradeView(Message):
    operation: str | None
    """The id to follow. None in a dry run, as is `state`."""
    state: OperationState | None
    nodes: list[NodeUpgrade]
    """In the order of the roll."""


class Switch(Message):
    attempt: str
    release: Release
    patience: float
    """The node rolls itself back unless it is told within this time to keep the release."""


class Verdict(Message):
    attempt: str


class Turn(Seen):
    """What the workflow is to do now."""

    step: str
    notes: list[str] = Field(default_factory=list)
    do: Literal["fetch", "copy", "switch", "keep", "wait", "end", "fail"]
    run: str = ""
    key: str = ""
    """The same for as long as the work in hand should go on."""
    platform: str = ""
    copies: dict[str, Release] = Field(default_factory=dict)
    node: str = ""
    switch: Switch | None = None
    again_in: float | None = None
    cancelled: bool = False


class Fetch(Message):
    run: str
    platform: str


class Done(Message):
    """The end of a turn's work, or of one node's share of it."""

    run: str
    key: str
    do: str
    node: str = ""
    error: str | None = None


READ_UPGRADE: Call[Ref, Turn] = Call("read_upgrade", "Choose the next step", Turn)
NOTE_UPGRADE: Call[Done, None] = Call("note_upgrade", "Record the step's outcome")
FETCH_RELEASE: Call[Fetch, None] = Call("fetch_release", "Download the release")
COPY_RELEASE: Call[Release, None] = Call("copy_release", "Copy the release")
TRY_RELEASE: Call[Switch, None] = Call("try_release", "Try the release")
KEEP_RELEASE: Call[Verdict, None] = Call("keep_release", "Keep the release")
