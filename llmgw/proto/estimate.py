"""What a model is expected to take, as `apply --dry-run` shows it. Sizes are bytes."""

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.models import Profile
from llmgw.proto.weights import Task


class Need(Message):
    """The memory that a profile takes of each GPU, or of the host if it has no GPUs."""

    weights: int
    kv_cache: int
    overhead: int
    total: int


class ProfileEstimate(Message):
    """Shows how a model would run with one profile."""

    profile: Profile
    need: Need | None = None
    """None when the weights are unseen, or their shape is unknown."""
    context: int
    slots: int
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    command: list[str]
    """The engine's command line, on the first node."""


class Estimate(Message):
    """Shows how a model would run with each of its profiles."""

    task: Task
    context: int
    """That of the first profile."""
    derived: bool
    """Whether llmgw chose the profiles."""
    profiles: list[ProfileEstimate]
    notes: list[str] = Field(default_factory=list)
