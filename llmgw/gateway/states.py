"""The life of an inference request. `Request` follows this table, and can make no other move.

    RECEIVING ──▶ QUEUED ◀──▶ SENT ──▶ STREAMING ◀──▶ RESUMING
                                └────▶ FORWARDING

    State        Holds of its key's limits   Holds a backend's slot   The client has had
    RECEIVING    no                          no                       nothing
    QUEUED       yes                         no                       nothing
    SENT         yes                         yes                      nothing
    STREAMING    yes                         yes                      whole events
    RESUMING     yes                         once it finds one        whole events
    FORWARDING   yes                         no                       part of a body

Every state leads to DONE, and only through `Request._settle`, which frees what is held and counts the usage.
"""

from enum import StrEnum, auto
from typing import Literal


class State(StrEnum):
    """Where a request is."""

    RECEIVING = auto()
    """Its key is checked, its body read, and its model looked up."""
    QUEUED = auto()
    """It needs a backend. With a free slot, it leaves this state at once."""
    SENT = auto()
    """A backend has it. If that one fails, another can be asked and the client notices nothing."""
    STREAMING = auto()
    """A backend's events are passed on."""
    RESUMING = auto()
    """Its stream was cut, and it needs a backend that continues from the text so far."""
    FORWARDING = auto()
    """An answer that is no stream, and is too large to hold, is passed on. It cannot be asked for again."""
    DONE = auto()


Event = Literal["admitted", "backend asked", "backend failed", "stream began", "large answer began", "ended"]
"""`backend failed`: and another may be tried. `ended`: with a whole answer, an error, or the client's leaving."""

TRANSITIONS: dict[State, dict[Event, State]] = {
    State.RECEIVING: {"admitted": State.QUEUED, "ended": State.DONE},
    State.QUEUED: {"backend asked": State.SENT, "ended": State.DONE},
    State.SENT: {
        "stream began": State.STREAMING,
        "large answer began": State.FORWARDING,
        "backend failed": State.QUEUED,
        # The same backend again, with the request in a form that it may not refuse.
        "backend asked": State.SENT,
        "ended": State.DONE,
    },
    State.STREAMING: {"backend failed": State.RESUMING, "ended": State.DONE},
    State.RESUMING: {"backend asked": State.STREAMING, "ended": State.DONE},
    State.FORWARDING: {"ended": State.DONE},
    State.DONE: {},
}
