"""API keys, as the admin API takes and shows them. Times are seconds since the epoch."""

import time
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, computed_field

from llmgw.proto.base import Message
from llmgw.proto.groups import Budget, GroupName, LimitChange
from llmgw.proto.names import Name
from llmgw.proto.units import Duration
from llmgw.proto.views import Body

EVERYONE = "*"
"""Stands for each account that has no allowance of its own."""
RATES = ("rpm", "tpm", "concurrent")

Origin = Literal["admin", "owner", "playground"]
Limit = Annotated[int, Field(ge=1, le=10**12)]


class KeyLimits(Body):
    """None sets no limit."""

    models: list[Name] | None = Field(None, min_length=1, max_length=200)
    """Names or aliases."""
    rpm: Limit | None = None
    tpm: Limit | None = None
    concurrent: Limit | None = None
    expires: Annotated[Duration, Field(gt=0)] | None = None
    """How long after its making the key ends."""


class KeyRequest(KeyLimits):
    """An API key to make."""

    name: Name
    account: Name | None = None
    """Default: the caller's. The admin token has none, nor has an admin's key for a group that they are not in."""
    group: GroupName | None = None
    """The one that it charges. Default: its account's first that has its models. Groups with a budget come first."""
    budget: Budget | None = None


class KeyChange(LimitChange, KeyRequest):
    """An API key, and what changes about it. `expires` counts from now."""

    name: Name = Field(repr=False, description="Its name, listed prefix or value.")
    account: Name | None = None
    group: GroupName | None = None
    clear: Sequence[Literal["group", "budget", "models", "rpm", "tpm", "concurrent", "expires"]] = ()


class RevokeRequest(Body):
    """Names the key or the token to revoke."""

    which: str = Field(
        pattern=r"^[^\x00]+$", max_length=1000, repr=False, description="Its name, listed prefix or value."
    )
    account: Name | None = None


class Allowance(KeyLimits):
    """The most that an account may give each key that it makes for itself."""

    account: Name
    keys: int = Field(5, ge=0, le=1000)
    """How many it may have at a time."""


class WhoseAllowance(Body):
    """Names an account, or `*` for everyone."""

    account: Name


class KeyView(Message):
    """An API key, without its secret."""

    name: str
    prefix: str
    account: str | None = None
    group: str | None = None
    origin: Origin = "admin"
    """Who has set its limits."""
    budget: Budget | None = None
    models: list[str] | None = None
    allowed_models: list[str] | None = None
    """Those of `models` that its group has now. None allows all."""
    rpm: int | None = None
    tpm: int | None = None
    concurrent: int | None = None
    created_at: float
    expires_at: float | None = None
    revoked_at: float | None = None
    used_at: float | None = None
    """To the minute."""
    blocked: bool = False
    """Its group was removed, or its account has left that and has no other. It may call no model."""
    suspended_at: float | None = None
    """When its account was suspended. It works again once its holder signs in through the issuer."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def state(self) -> Literal["active", "blocked", "suspended", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        if self.expires_at is not None and self.expires_at <= time.time():
            return "expired"
        if self.suspended_at is not None:
            return "suspended"
        return "blocked" if self.blocked else "active"


class NewKey(Message):
    """An API key that has just been made, with its secret."""

    name: str
    key: str
    notes: list[str] = Field(default_factory=list)
