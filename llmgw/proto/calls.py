"""The names of workflows and activities, with the types that they take and give.

Workflow histories hold these names and values, so neither may change its meaning.
An activity whose name begins with `read_` writes nothing.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.fleet import Phase
from llmgw.proto.models import Profile
from llmgw.proto.names import Host, ReplicaId
from llmgw.proto.weights import ServedWeights, Task

NAMESPACE = "default"
CONTROL_QUEUE = "control"
CHANGED = "changed"
"""The signal that makes any workflow read the store again."""
STORED = "stored"
"""Set in the input of a signal whose command is in the store already, so that it is not run twice."""
REFUSED = "Refused"
"""The type of an activity's error that trying again will not cure."""
WAITING = "Waiting"
"""The type of the error with which an activity leaves its waiting to the workflow."""

In = TypeVar("In")
Out = TypeVar("Out")


def server_queue(server: str) -> str:
    return f"server-{server}"


def node_queue(node: str) -> str:
    return f"node-{node}"


@dataclass(frozen=True)
class Call(Generic[In, Out]):
    """An activity's signature."""

    name: str
    summary: str
    """What it does, as Temporal's web UI shows it."""
    gives: Any = None


class Ref(Message):
    """A workflow's only input: which operation it is. The rest is in the store."""

    id: str
    kind: str
    subject: str = ""


RECONCILE = Ref(id="reconcile", kind="Reconcile")
SLURM_CLUSTER = Ref(id="slurm", kind="SlurmCluster")


def replica_ref(replica: str) -> Ref:
    return Ref(id=f"replica/{replica}", kind="Replica", subject=replica)


def install_ref(node: str, engine: str) -> Ref:
    return Ref(id=f"install/{node}/{engine}", kind="InstallEngine", subject=f"{node}/{engine}")


class Progress(Message):
    """The answer to the `progress` query."""

    id: str
    step: str
    notes: list[str] = Field(default_factory=list)
    """What the operator should be told along the way. The list only grows."""
    question: list[FabricSuggestion] = Field(default_factory=list)
    """Fabrics that it waits to have named."""


class Outcome(Message):
    """How an operation ended, by its intent as of `generation`."""

    id: str
    generation: int
    step: str
    failed: bool = False
    cancelled: bool = False
    """It has failed only in that someone called it off."""


class Seen(Message):
    """An operation's intent, as of `generation`."""

    generation: int
    unacknowledged: bool = False
    """The sweep goes on signalling until the workflow answers with `ACKNOWLEDGE`."""


class Receipt(Message):
    """Says that an operation's workflow has read its intent, up to `generation`."""

    id: str
    generation: int


ACKNOWLEDGE: Call[Receipt, None] = Call("acknowledge", "Record that the change was seen")
NOTE_STEP: Call[Progress, None] = Call("note_step", "Record the progress")
FINISH: Call[Outcome, bool] = Call("finish", "Record the outcome", bool)
"""False when the intent has changed meanwhile, and the workflow must go on."""
CANCEL: Call[Ref, str] = Call("cancel", "Cancel the operation, or say why not", str)


class Planned(Message):
    """The result of one round of planning."""

    summary: str
    again_in: float | None = None


PLAN_AND_COMMIT: Call[Ref, Planned] = Call("plan_and_commit", "Place the replicas", Planned)


class RankOffer(Message):
    """Where the other ranks can reach a node."""

    on_fabric: Host | None
    """None where the fabric's adapters have no IP address."""
    otherwise: Host
    port: int | None = Field(ge=1024, lt=65536)
    """Of the rendezvous. Only rank 0 has one."""
    addresses: list[Host] = Field(default_factory=list, max_length=256)
    """All that its connections may come from."""


class Rendezvous(Message):
    """Where the ranks of a replica on several nodes meet."""

    host: str
    port: int
    own_address: str
    peers: list[str] = Field(default_factory=list)
    """The addresses of all the replica's nodes. No others reach the engine's ports."""


class ShardSpec(Message):
    """All that a node needs to run its part of a replica."""

    replica: ReplicaId
    node: str
    model: str
    task: Task
    context: int
    profile: Profile
    gpus: list[int]
    load_timeout: float
    backoff: float
    finish_streams: float
    stall: float = 300.0
    rank: int = 0
    fabric: str | None = None
    """One that all nodes of the replica are on, if there are several."""
    rendezvous: Rendezvous | None = None
    has_env: bool = False
    """The node asks the server for the model's `env`, so that no workflow's history holds it."""
    context_checked: bool = False
    """The server has held `context` to the weights' own limit, so the engine need not."""


class ReplicaIntent(Seen):
    """What the store wants of a replica, and what its nodes have reported."""

    phase: Phase | None = None
    """None once there is no reservation."""
    nodes: list[str] = Field(default_factory=list)
    engine_ready: bool = False
    install_ended: bool = False
    """It waits for an engine whose install has failed or was cancelled."""
    loaded: bool = False
    """Every shard's engine answers its health check."""
    detail: str = ""
    failed: bool = False
    running_on: list[str] = Field(default_factory=list)
    """The nodes whose last report has its runner alive."""
    read_at: float | None = None
    """By the clock that `deadline` goes by, which need not be Temporal's."""
    deadline: float | None = None
    """Of a drain on one of its nodes. From then on, open requests are not waited for."""
    broken: bool = False
    """It has lost one of several ranks, so its open requests cannot end."""
    leader_serves: bool = False
    """Rank 0 may have open requests, for which it needs the other ranks."""
    answers: bool = True
    """False while one of its nodes is silent."""


class ShardStop(Message):
    """Tells a node to stop its part of a replica."""

    replica: ReplicaId
    at_once: bool = False
    keep_log: bool = False


class ShardRef(Message):
    """One node's part of a replica."""

    replica: ReplicaId
    node: str


class Staged(Message):
    """A replica whose weights the server has, ready to be sent to its nodes."""

    shards: list[ShardSpec]
    weights: ServedWeights


class ShardLaunch(Message):
    """Tells a node to fetch or start its part of a replica."""

    shard: ShardSpec
    weights: ServedWeights


class ReplicaNote(Message):
    """Why a replica is to stop, or has failed."""

    replica: ReplicaId
    detail: str = ""


READ_REPLICA: Call[Ref, ReplicaIntent] = Call("read_replica", "Read the replica's state", ReplicaIntent)
BEGIN_REPLICA: Call[Ref, None] = Call("begin_replica", "Record that it is starting")
GIVE_UP_ON_ENGINE: Call[Ref, None] = Call("give_up_on_engine", "Record that its engine will not come")
PREPARE_WEIGHTS: Call[Ref, Staged] = Call("prepare_weights", "Download the weights", Staged)
FETCH_WEIGHTS: Call[ShardLaunch, None] = Call("fetch_weights", "Copy the weights")
OFFER_RANK: Call[ShardSpec, RankOffer] = Call("offer_rank", "Claim the GPUs", RankOffer)
START_SHARD: Call[ShardLaunch, None] = Call("start_shard", "Start the engine")
PROVE_AND_ROUTE: Call[Ref, None] = Call("prove_and_route", "Ask for a token, then route requests")
ASK_TO_STOP: Call[ReplicaNote, None] = Call("ask_to_stop", "Record the stop")
FAIL_REPLICA: Call[ReplicaNote, None] = Call("fail_replica", "Record the failure")
STOP_SHARD: Call[ShardStop, None] = Call("stop_shard", "Finish open requests and stop the engine")
RELEASE_SHARD: Call[ShardRef, None] = Call("release_shard", "Free one node's GPUs")
RELEASE_REPLICA: Call[Ref, None] = Call("release_replica", "Free the GPUs")
