"""`node upgrade`: what is asked for, how far it has got, and what its workflow's activities exchange."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Outcome, Ref
from llmgw.proto.files import Blob
from llmgw.proto.maintenance import Status
from llmgw.proto.names import NodeId
from llmgw.proto.views import Body, OperationState

UPGRADE = Ref(id="upgrade", kind="UpgradeNodes")

ReleaseName = Annotated[str, StringConstraints(pattern=r"^[0-9A-Za-z][0-9A-Za-z.+_-]{0,99}$")]
Stage = Literal["waiting", "copying", "copied", "trying", "upgraded", "current", "skipped", "failed"]
TrialStage = Literal["restarting", "watching", "sound"]


class UpgradeRequest(Body):
    """The nodes to give the server's release."""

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
    """A bundle of llmgw for one platform."""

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
    attempt: Attempt | None = None
    cancelled_by: str | None = None
    failure: str | None = None

    @property
    def stopping(self) -> bool:
        """No further node is begun."""
        return self.failure is not None or self.cancelled_by is not None

    def stop_of(self, node: str) -> Stop:
        return next(stop for stop in self.stops if stop.node == node)

    def with_stop(self, new: Stop) -> Self:
        return self.model_copy(update={"stops": [new if s.node == new.node else s for s in self.stops]})

    def marked(self, node: str, state: Stage, detail: str = "") -> Self:
        return self.with_stop(self.stop_of(node).model_copy(update={"state": state, "detail": detail}))

    def with_attempt(self, attempt: Attempt | None) -> Self:
        return self.model_copy(update={"attempt": attempt})


class NodeUpgrade(Stop):
    """One node of an upgrade, with the release that it gets."""

    to: str | None = None
    """None until the bundle for its platform is built."""


class UpgradeView(Message):
    """An upgrade, node by node."""

    operation: str | None
    """The id to follow. None in a dry run, as is `state`."""
    state: OperationState | None
    nodes: list[NodeUpgrade]
    """In the order of the roll."""


class Switch(Message):
    """Tells a node to restart its agent on a release, on trial."""

    attempt: str
    release: Release
    patience: float
    """The node rolls itself back unless it is told within this time to keep the release."""


class Verdict(Message):
    """Tells a node to keep the release that it is trying."""

    attempt: str


class UpgradeStatus(Status):
    """How far the whole upgrade has got. It has not `ended` while a node is on trial."""

    notes: list[str] = Field(default_factory=list)
    cancelling: bool = False


class Batch(Message):
    """Nodes of one rack that copy the release together."""

    run: str
    """Of the roll. A step that outlives its upgrade must not change the next one."""
    rack: str | None
    nodes: list[str]


class Rack(Message):
    """A rack's nodes that are yet to be upgraded. The nodes with no rack come last, as one more."""

    name: str | None
    batches: list[Batch]


class Selection(Message):
    """What a batch needs next. Nodes that have the release already, or cannot be upgraded, are left out."""

    to_fetch: list[str] = Field(default_factory=list)
    """The platforms whose bundles the server lacks."""
    copying: list[str] = Field(default_factory=list)
    copied: list[str] = Field(default_factory=list)


class Fetch(Message):
    """A bundle for the server to download or build."""

    run: str
    platform: str


class FetchError(Message):
    """Why the server has no bundle."""

    run: str
    error: str


class CopyResult(Message):
    """The end of one node's copy."""

    run: str
    node: str
    error: str | None = None


class TrialStatus(Message):
    """How the trial that is under way stands."""

    node: str
    rack: str | None
    stage: TrialStage
    words: str
    switch: Switch


class TrialError(Message):
    """Why a node did not try, or did not keep, the release."""

    attempt: str
    error: str


READ_UPGRADE: Call[Ref, UpgradeStatus] = Call("read_upgrade", "Read how far it has got", UpgradeStatus)
READ_RACKS: Call[Ref, list[Rack]] = Call("read_racks", "Read which racks are left", list[Rack])
SELECT_NODES: Call[Batch, Selection] = Call("select_nodes", "Leave out nodes that need no upgrade", Selection)
FETCH_RELEASE: Call[Fetch, None] = Call("fetch_release", "Download the release")
NOTE_FETCH_ERROR: Call[FetchError, None] = Call("note_fetch_error", "Record that the download failed")
BEGIN_COPIES: Call[Batch, dict[str, Release]] = Call(
    "begin_copies", "Let the nodes fetch the release", dict[str, Release]
)
NOTE_COPY: Call[CopyResult, None] = Call("note_copy", "Record the end of a copy")
BEGIN_TRIAL: Call[Batch, None] = Call("begin_trial", "Record what works under the old agent")
JUDGE_TRIAL: Call[Ref, TrialStatus | None] = Call("judge_trial", "Judge the new agent", TrialStatus | None)
NOTE_TRIAL_ERROR: Call[TrialError, None] = Call("note_trial_error", "Record the node's error")
FINISH_UPGRADE: Call[Outcome, bool] = Call("finish_upgrade", "Record the outcome", bool)
COPY_RELEASE: Call[Release, None] = Call("copy_release", "Copy the release")
TRY_RELEASE: Call[Switch, None] = Call("try_release", "Try the release")
KEEP_RELEASE: Call[Verdict, None] = Call("keep_release", "Keep the release")
