"""Lending by demand: its settings, its decisions, and its replay over recorded load."""

from typing import Literal

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.calls import Ref

AUTO = Ref(id="slurm-auto", kind="SlurmAuto")
DEFAULT_NOTICE = 120.0
DEFAULT_LOAD_TIME = 180.0


class AutoSettings(Message):
    """The terms on which nodes follow demand, as `ctl slurm auto on` has set them."""

    nodes: list[str] | None = None
    """Those that may be lent. None means all of Slurm's."""
    spare_gpus: int | None = None
    """Kept free for inference beyond its recent peak. None leaves the number to llmgw."""
    notice: float = DEFAULT_NOTICE
    """How long a job has to save its state."""
    cancel_jobs: bool = False
    """A job that cannot be requeued is cancelled, rather than left to end."""


class Decision(Message):
    """One lend or take-back that demand has called for."""

    at: float
    action: Literal["lend", "recall", "return"]
    """`recall` gives the jobs notice. With `return`, the node comes back once it has none."""
    nodes: list[str]
    reason: str


class Pause(Message):
    """A time for which something that has failed is not tried again."""

    since: float
    seconds: float


class AutoMemory(Message):
    """What the policy must remember from one decision to the next."""

    recalled_at: dict[str, float] = Field(default_factory=dict)
    """For each node that is on its way back."""
    idle_since: dict[str, float] = Field(default_factory=dict)
    lent_for: dict[str, str] = Field(default_factory=dict)
    """The job that each node was lent for, until some job runs there."""
    passed_over: dict[str, Pause] = Field(default_factory=dict)
    """Jobs that did not start on the nodes that they got."""
    stuck: dict[str, Pause] = Field(default_factory=dict)
    """Nodes that could not be emptied."""
    short_at: float | None = None
    """When the models last lacked room."""


class AutoStatus(Message):
    """What `ctl slurm status` shows of lending by demand."""

    settings: AutoSettings
    detail: str
    """What it does or waits for now, with figures."""
    decisions: list[Decision] = Field(default_factory=list)
    """The latest, newest first."""


class GpuSample(Message):
    """Who had the GPUs at one time, and how many each side wanted."""

    at: float
    total: int
    serving: float
    """Reserved for replicas."""
    lent: float
    """On nodes that Slurm has, or that are on their way back."""
    needed: float | None
    """By the requests in flight. None while the load is unknown."""
    wanted: float | None
    """By Slurm's running and waiting jobs. None while the queue is unread, and for a replay's endless one."""


class RecordedLoad(Message):
    """Each model's requests in flight over time. Between two times, load changes in a straight line."""

    times: list[float]
    """Seconds since the epoch, rising."""
    models: dict[str, list[float]]
    """A value for each of `times`."""


class Loan(Message):
    """One node's stay with Slurm in a replay. Times are seconds after the load's first row."""

    node: str
    lent_at: float
    recalled_at: float | None
    """When its jobs get notice."""
    reason: str = ""
    recall_reason: str = ""


class Replay(Message):
    """What lending by demand would have done with a recorded load."""

    seconds: float
    loans: list[Loan]
    lent_gpu_hours: float
    job_hours: int
    """The whole hours in all loans, which is how many one-node jobs of an hour would have ended."""
    possible_job_hours: int
    """The same, had every node that the load did not need been lent, with no notice and no loading."""
    requeues: int
    needed_gpu_hours: float
    short_gpu_hours: float
    """What inference needed beyond the GPUs that were not away."""
    longest_shortage: float
    """In seconds."""
    samples: list[GpuSample] = Field(default_factory=list, exclude=True)
    """One a minute, for the chart."""
