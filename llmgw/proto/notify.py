"""Notifications of what needs attention."""

from typing import Literal

from llmgw.proto.base import Message
from llmgw.proto.views import ProblemKind, Severity

Level = Literal["info", "success", "warning", "failure"]
"""Apprise's types, which choose a message's colour."""


class Notification(Message):
    """One message to a receiver, as plain text."""

    level: Level
    title: str
    body: str


class Trouble(Message):
    """One problem of one node, model or other subject, followed from its first sight to a while after its end."""

    kind: ProblemKind
    name: str
    title: str
    first_seen: float
    last_seen: float
    told: Severity | None = None
    """What the receivers have been told of it. None until then, and again once they have been told its end."""
    returns: int = 0
    """How often it has come back soon after its end."""


class Delivery(Message):
    """What became of a sample that was sent to one receiver."""

    receiver: str
    """Its place in `notify` and its kind. The URL is secret."""
    error: str | None
