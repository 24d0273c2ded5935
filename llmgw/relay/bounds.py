"""Limits on what callers can make a server hold, and each owner's part of that."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Bounds:
    """Limits what callers can make a server hold, in bytes and seconds."""

    head: int
    body: int
    all_bodies: int
    silence: float
    """For a request's whole head, and for each piece of its body."""
    keep_alive: float
    stalled: float
    """How long a caller may leave its answer unread."""
    tick: float = 1.0
    each_request: int = 8 * 1024
    """What a request counts for in `all_bodies` besides its body, so that their number is bounded too."""


class Share:
    """Counts the memory that one owner's open requests hold.

    An owner may hold as much as is still free. So one gets at most half, and leaves room for others.
    """

    def __init__(self, owner: str = "") -> None:
        self.owner = owner
        self.held = 0
