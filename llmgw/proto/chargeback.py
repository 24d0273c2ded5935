"""Who is charged for tokens, GPU time and energy."""

from typing import Literal, NamedTuple, TypedDict

from pydantic import Field

from llmgw.proto.base import Message

By = Literal["key", "account", "group"]

IDLE = "(idle)"
UNUSED = "(unused model)"
UNAVAILABLE = "(unavailable)"
UNOBSERVED = "(unobserved)"
NOBODY = (IDLE, UNUSED, UNAVAILABLE, UNOBSERVED)
"""The rows of a report that charge nobody. No account or group can have a name in brackets."""
SLURM = "(slurm)"
"""Stands for the key of a job."""
UNKNOWN = "(unknown)"
"""A key that the store does not have, as after a restore from an older backup, or a job's unnamed user."""
SHOWN_FOR_NONE = {"account": "(no account)", "group": "(no group)"}


class Payer(NamedTuple):
    """Names whom a row of usage charges, and for which model. What it lacks is empty."""

    account: str
    key: str
    model: str
    group: str

    @classmethod
    def nobody(cls, why: str, model: str = "") -> "Payer":
        """`why` is one of `NOBODY`."""
        return cls(why, why, model, why)


class Only(TypedDict, total=False):
    """Keeps only the usage that has these names, as a report shows them. None keeps all."""

    account: str | None
    key: str | None
    model: str | None
    group: str | None


class Holding(NamedTuple):
    """What one payer has of the fleet at one moment."""

    gpus: float = 0.0
    watts: float = 0.0
    estimated_watts: float = 0.0
    """The part of `watts` that no sensor gave."""


class Charge(Message):
    """One row of a report. It has only the names that the report is by."""

    key: str | None = None
    account: str | None = None
    model: str | None = None
    group: str | None = None
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    gpu_hours: float
    kwh: float
    estimated_kwh: float = Field(description="The part of `kwh` that no sensor measured.")
