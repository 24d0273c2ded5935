"""What the agent, the gateway and the server agree on with a runner.

A runner is `python -m llmgw.runner DIR`. It reads `DIR/spec.json`, holds a lock on `DIR/runner.lock` for as
long as it lives, and keeps `DIR/status.json` current. SIGTERM makes it refuse new requests, finish open ones
and stop; SIGINT stops it at once.
"""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from llmgw.proto.base import Message
from llmgw.proto.confinement import Confinement
from llmgw.proto.names import ReplicaId
from llmgw.proto.ports import RUNNER_PORTS, PortRange
from llmgw.proto.weights import Task

SPEC_FILE = "spec.json"
STATUS_FILE = "status.json"
LOCK_FILE = "runner.lock"
LOG_FILE = "engine.log"
ENGINE_SOCKET = "engine.sock"
"""Relative to the engine's working directory: a socket's path is limited to 107 bytes."""

REPLICA_HEADER = "x-llmgw-replica"
"""Every request names the replica that it is meant for, those for the status and the log too."""
RETRY_HEADER = "x-llmgw-retry"
"""On a 503: the engine did no work for this request, so it is safe to send elsewhere."""
STATUS_PATH = "/_llmgw/status"
"""GET gives a `RunnerStatus`, in every state."""
LOG_PATH = "/_llmgw/log"
"""GET `?offset=N` gives a `LogChunk`; without an offset, the end of the log. For servers only."""
HEALTH_PATH = "/_llmgw/health"
"""GET gives the engine's own answer to a health check, or the 503 that a request would get."""
METRICS_PATH = "/_llmgw/metrics"
"""GET gives the engine's own /metrics."""

RERANK_PATH = "/v1/rerank"
INFERENCE_PATHS = frozenset(
    {
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/embeddings",
        RERANK_PATH,
        "/v1/responses",
        "/v1/messages",
    }
)
"""With `TOKENIZER_PATHS`, all that a runner relays, and only as POST. An engine's other routes can pause it or swap
its weights."""
TOKENIZER_PATHS = frozenset({"/tokenize", "/apply-template"})

MAX_BODY = 32 * 2**20
RUNNER_BODY = 2**30
"""What a runner takes. The limit that clients meet is the gateway's, which is a setting."""
LOG_TAIL_CHARS = 4000


class Watch(Message):
    """How to tell an engine that works from one that only answers HTTP."""

    model: str
    task: Task
    patience: float
    counters: list[str] = Field(default_factory=list)
    """Series of its /metrics that change with every step that it computes."""
    cpu_is_work: bool = False
    """False on a GPU, where a hung engine spins."""
    probe_idle: bool = False
    """False where a probe would push a cached prompt out."""


class GpuUse(Message):
    """Tells a runner which GPUs its engine gets, and how to hand them over."""

    uuids: list[str]
    nvidia_smi: Path | None = None
    turns: Path | None = None
    """A folder of locks. Engines that share a GPU load in turn, since each sizes itself by what is free."""
    by_index: bool = False
    """It reads no UUID in CUDA_VISIBLE_DEVICES. Indexes can change, so they are looked up at each start."""
    share_of_free: tuple[str, int] | None = None
    """A flag, and the bytes that it is to give as a fraction of what is free at the start."""


class RunnerSpec(Message):
    """Tells a runner how to start, watch and stop its engine."""

    replica: ReplicaId
    command: list[str]
    env: dict[str, str] = Field(default_factory=dict)
    """The engine's whole environment."""
    secrets: list[str] = Field(default_factory=list)
    """The names of the variables whose values must stay out of the log."""
    engine: str = ""
    host: str
    """The address to listen on."""
    ports: PortRange = RUNNER_PORTS
    """It takes the one in an earlier status file if that is among these and free, else any of these."""
    pki: Path
    workdir: str = "."
    """The engine's working directory, inside DIR."""
    confinement: Confinement | None = None
    gpus: GpuUse | None = None
    rank: int | None = None
    """In a replica of several nodes. A rank is never started twice, and only rank 0 is probed and asked."""
    peers: list[str] = Field(default_factory=list)
    """As in `Rendezvous`."""
    open_ports: bool = False
    watch: Watch | None = None
    alias: str | None = None
    """Replaces `model` in each request, for an engine that cannot take the real name."""
    hints: dict[str, str] = Field(default_factory=dict)
    """No longer filled or read. Release 0.1.0 wrote it, and a recorded field keeps its name."""
    health_path: str = "/health"
    load_timeout: float = 1800.0
    backoff: float = 1.0
    max_crashes: int = 4
    """Crashes in a row after which the runner gives up and shows `failed`."""
    stable_after: float = 60.0
    """An engine that was ready for this long starts the count again."""
    finish_streams: float = 600.0


RunnerState = Literal["loading", "ready", "backoff", "failed", "stopping", "stopped"]


def _known_state(given: object) -> object:
    """A later release's runner may have more states. Such a one is there, and is not known to be ready."""
    return "loading" if isinstance(given, str) and given not in get_args(RunnerState) else given


FailureKind = Literal["transient", "node", "model", "peer"]
"""Where another try can succeed.

`transient`: here, as far as is known. `node`: only on another node, or once this one has changed. `model`: nowhere,
until the model or the engine's version changes. `peer`: this rank only lost another, which has the cause.
"""


def _known_kind(given: object) -> object:
    return "transient" if isinstance(given, str) and given not in get_args(FailureKind) else given


class RunnerStatus(Message):
    """Says what a runner's engine is doing, and how it last failed."""

    state: Annotated[RunnerState, BeforeValidator(_known_state)]
    runner_pid: int
    port: int = Field(ge=0, lt=65536)
    pid: int | None = None
    """The engine's, which also names its process group."""
    started: float | None = None
    """The engine's `psutil` creation time, which tells it from a later process with the same pid."""
    session: int | None = None
    """The engine's session id, which tells its workers from strangers once the engine itself is gone."""
    restarts: int = 0
    exit_code: int | None = None
    """Of the last engine that ended; negative for a signal."""
    detail: str = Field("", max_length=1000)
    log_tail: str = Field("", max_length=LOG_TAIL_CHARS)
    """Set when an engine has crashed. It ends with the cause, where one was found."""
    failure: Annotated[FailureKind, BeforeValidator(_known_kind)] = "transient"
    """Of the last crash."""

    @property
    def blame(self) -> int:
        """Of a replica's ranks, the one with the most says best why the replica failed."""
        if self.state != "failed":
            return 0
        return {"peer": 1, "transient": 2, "node": 3, "model": 3}[self.failure]


class LogChunk(Message):
    """A piece of an engine's log."""

    text: str
    offset: int
    """Pass this back to read on."""
