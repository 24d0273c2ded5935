"""What a restore waits for."""

from typing import Literal

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.views import Body

OWNER = "restore"
LOOK = "`llmgw server confirm-restore --dry-run`"
VALID_AGAIN = (
    "API keys, personal tokens, passwords, accounts and certificates that were revoked, changed or removed since "
    "the backup are valid again once the restore is confirmed; revoke them first. "
    "Holds, drains and cordons made since are gone"
)


class Difference(Message):
    """One way in which a node disagrees with a restored backup."""

    node: str
    kind: Literal["node", "replica", "lend", "user", "slurm", "engine"]
    what: str
    then: str
    """What confirming does about it."""


class RestoreView(Message):
    """Says whether a restore waits to be confirmed, and what confirming would do."""

    waiting: bool = False
    summary: str = "no restore is waiting"
    paused: bool = False
    """No operation runs, on any node."""
    keys_withheld: bool = False
    """A gateway with no table of its own refuses the backup's API keys."""
    taken_at: float | None = None
    differences: list[Difference] = Field(default_factory=list)
    unheard: list[str] = Field(default_factory=list)
    """Nodes that may differ in any way."""
    digest: str = ""
    """Of the differences."""


class ConfirmRequest(Body):
    """Confirms a restore, provided that its differences are still those that were shown."""

    digest: str = Field(
        "", max_length=64, description="Of the differences, as the dry run's `scope` gives it."
    )
