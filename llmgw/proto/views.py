"""The admin API's requests and answers. Times are seconds since the epoch."""

from typing import Literal

from pydantic import ConfigDict, Field

from llmgw.proto.agent_api import Certificates
from llmgw.proto.base import Message, Settings
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.estimate import Estimate
from llmgw.proto.files import Transfer
from llmgw.proto.gpu_faults import GpuFault
from llmgw.proto.insight import Move
from llmgw.proto.models import Count, ModelList
from llmgw.proto.names import Name, NodeId, ServerAddress

NodeState = Literal["ready", "cordoned", "draining", "drained", "unreachable", "lost"]
NodeStatus = Literal[NodeState, "unhealthy", "held", "lending", "lent", "reclaiming"]
Holder = Literal["llmgw", "slurm", "held", "unhealthy"]
ReplicaState = Literal["pending", "starting", "serving", "restarting", "unreachable", "stopping", "failed"]
ModelState = Literal[
    "serving", "starting", "updating", "unplaced", "failed", "stopping", "stopped", "deleting"
]
OperationState = Literal["running", "done", "failed"]


class ClaimView(Message):
    """One owner's reason for keeping a node out of service."""

    owner: str
    effect: Literal["cordon", "drain"]
    reason: str
    author: str = ""
    since: float = 0.0
    grace_ends: float | None = None
    deadline: float | None = None


class EngineView(Message):
    """The state of one engine on a node."""

    state: Literal["installing", "ready", "failed", "unsupported"]
    version: str | None = None
    """The one in use."""
    build: str | None = None
    gpu_classes: list[str] | None = None
    """Those that it may be given. None means all."""
    detail: str = ""
    choice: str = "auto"
    chosen_by: str | None = None


class GpuView(Message):
    """One GPU of a node."""

    index: int
    uuid: str | None
    name: str | None
    gpu_class: str | None
    memory: int | None
    unusable: str | None = None
    serial: str | None = None
    fault: GpuFault | None = None


class NodeView(Message):
    """A node, as `ctl nodes` lists it."""

    id: str
    state: NodeState
    status: NodeStatus = "ready"
    """The state, but with the cause where that is the node's health, a hold or Slurm."""
    holder: Holder = "llmgw"
    """Who has the node. Of several, the one that an operator must know of first."""
    claims: list[ClaimView]
    labels: dict[str, str]
    domains: list[str] = Field(default_factory=list)
    address: str
    release: str
    kernel: str = ""
    driver_version: str | None = None
    cuda_version: str | None = None
    """The newest that the driver supports."""
    cpus: int
    memory: int
    gpus: list[GpuView]
    engines: dict[str, EngineView]
    fabrics: list[str] = Field(default_factory=list)
    replicas: list[str]
    seen_at: float


class ShardView(Message):
    """The part of a replica that runs on one node."""

    node: str
    gpus: list[int]
    pid: int | None


class ReplicaView(Message):
    """One running copy of a model."""

    id: str
    model: str
    version: int
    state: ReplicaState
    shards: list[ShardView]
    detail: str
    restarts: int
    exit_code: int | None
    log_tail: str
    created_at: float


class ModelView(Message):
    """A model, and how many of its replicas serve."""

    name: str
    aliases: list[str] = Field(default_factory=list)
    source: str | None
    """As pinned."""
    endpoints: list[str]
    endpoints_down: list[str] = Field(default_factory=list)
    """Those that a gateway gets no answer from. `detail` says why."""
    version: int
    state: ModelState
    replicas: int
    """How many are wanted."""
    range: tuple[int, int] | None = None
    """The least and the most, if it scales on load."""
    serving: int
    detail: str


class OperationView(Message):
    """A piece of long work, and how far it has got."""

    id: str
    kind: str
    state: OperationState
    cancelled: bool = False
    """Someone called it off. Its `state` is `failed`, since what was asked for has not happened."""
    step: str
    """What it is doing or waiting for; once ended, the outcome. May run over several lines."""
    transfer: Transfer | None = None
    attempt: int = 1
    """Of the step. Only a single operation's view has it."""
    last_error: str = ""
    """What ended the attempt before."""
    notes: list[str] = Field(default_factory=list)
    question: list[FabricSuggestion] = Field(default_factory=list)
    """Fabrics that it waits to have named, at `/api/v1/nodes/fabrics`."""
    node: str | None = None
    """For `node add`, once it is known."""
    parts: list["OperationView"] = Field(default_factory=list)
    """Operations that this one waits for."""
    author: str = ""
    started_at: float
    updated_at: float

    @property
    def shown_state(self) -> str:
        return "cancelled" if self.cancelled else self.state


class Cancelled(Message):
    """What cancelling an operation has done."""

    id: str
    outcome: str


class ModelChange(Message):
    """What a command has done to one model."""

    model: str
    action: Literal["created", "updated", "scaled", "unchanged", "deleted", "rolled back"]
    source: str | None = None
    estimate: Estimate | None = None
    """From `apply`, for a model that llmgw runs."""
    moves: list[Move] = Field(default_factory=list)
    """Only in a dry run."""
    staging: str | None = None
    """The operation that copies its weights ahead of need."""
    notes: list[str] = Field(default_factory=list)
    operation: str
    """The id to follow at `/api/v1/operations/{id}`."""


class ReplicaLog(Message):
    """A piece of an engine's log."""

    replica: str
    text: str
    offset: int
    error: str | None = None
    """Why the log cannot be read just now."""


class SignInLink(Message):
    """A link that signs a browser in once."""

    path: str
    """To append to the admin address."""
    expires_at: float


class IssuedNode(Message):
    """A node's certificate, and the servers that it is to call."""

    certificates: Certificates
    servers: list[str]


class Body(Settings):
    """A request to the admin API. A field that it does not know is refused."""

    # FastAPI warns of a lost alias for each body whose model is built late.
    model_config = ConfigDict(defer_build=False)


class CancelRequest(Body):
    """Names the operation to cancel."""

    id: str = Field(max_length=1000)


class ApplyRequest(Body):
    """The models to create or change."""

    models: ModelList
    dry_run: bool = False
    stage: bool = False
    """Also copies the weights to every node that could run the model."""
    may_interrupt: bool = False
    """Agrees that a model's only serving replica is stopped, if its new version fits nowhere else."""


class RollbackRequest(Body):
    """Names the model to roll back."""

    model: Name
    may_interrupt: bool = False


class ScaleRequest(Body):
    """A model, and how many replicas it is to have."""

    model: Name
    replicas: Count


class LogsRequest(Body):
    """Whose logs to read, and from where."""

    target: Name
    """A model or a replica."""
    offsets: dict[str, int] = Field(default_factory=dict)
    """By replica, from the last answer. A replica that is not named gives the end of its log."""


class CordonRequest(Body):
    """Why nodes are cordoned."""

    reason: str = Field("", max_length=500)


class IssueRequest(Body):
    """A node's request for a certificate."""

    node: NodeId
    csr: str = Field(max_length=8192)
    servers: list[ServerAddress] = Field(default_factory=list)


Severity = Literal["critical", "warning"]
SubjectType = Literal[
    "restore", "gateway", "model", "weights", "node", "domain", "slurm", "operation", "server", "budget"
]
ProblemKind = Literal[
    "restore_waiting",
    "gateway_out_of_date",
    "gateway_silent",
    "requests_failing",
    "budget_low",
    "budget_spent",
    "model_down",
    "model_degraded",
    "model_failed",
    "model_unplaced",
    "endpoint_down",
    "weights_lost",
    "last_replica",
    "drain_blocked",
    "node_silent",
    "node_unhealthy",
    "node_kept_out",
    "gpu_fault",
    "engine_failed",
    "slurm_failed",
    "slurm_unconfined",
    "slurm_queue_unread",
    "hold_draining",
    "hold_relabelled",
    "location_clash",
    "over_power",
    "operation_failed",
    "operation_asks",
    "temporal_away",
    "certificate_not_renewed",
    "authority_ending",
    "notify_failing",
    "sso_failing",
    "sso_access_ending",
]


class ProblemView(Message):
    """Something that needs an operator's attention."""

    severity: Severity
    subject: str
    what: str
    fix: str
    kind: ProblemKind
    about: SubjectType
    names: list[str]
    """All of the nodes, or the one model, domain or operation, that `subject` sums up."""
