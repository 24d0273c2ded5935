"""Labels, drains and holds: the admin API's bodies, and what their workflows exchange."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Outcome, Ref, Seen
from llmgw.proto.facility import Domain
from llmgw.proto.insight import DomainDraw, Move
from llmgw.proto.names import Labels, Sentence, check_label_key
from llmgw.proto.units import Duration
from llmgw.proto.views import Body

OPERATOR = "operator"
HOLD = "hold:"
FACILITY = Ref(id="facility", kind="Facility")


def drain_ref(node: str, owner: str) -> Ref:
    id = f"drain/{node}" if owner == OPERATOR else f"drain/{node}/{owner}"
    return Ref(id=id, kind="DrainNode", subject=f"{node}/{owner}")


def hold_ref(domain: str) -> Ref:
    return Ref(id=f"hold/{domain}", kind="HoldDomain", subject=domain)


def booking_ref(domain: str) -> Ref:
    return Ref(id=f"booking/{domain}", kind="BookedHold", subject=domain)


class LabelRequest(Body):
    """The labels to set, and the keys to remove."""

    set: Labels = Field(default_factory=dict, max_length=256)
    remove: list[Annotated[str, AfterValidator(check_label_key)]] = Field(
        default_factory=list, max_length=256
    )


class Labelled(Message):
    """A node's labels after a change."""

    node: str
    labels: dict[str, str]
    notes: list[str]


class DrainRequest(Body):
    """Why nodes are drained, and how long their replicas may take to move."""

    reason: str = Field("", max_length=500)
    grace: Duration | None = None
    deadline: Duration | None = None
    dry_run: bool = False


class HoldRequest(DrainRequest):
    """A domain to hold, whether to empty it, and when."""

    domain: Domain
    drain: bool = False
    at: str | None = Field(None, max_length=100)
    until: str | None = Field(None, max_length=100)
    zone: str | None = Field(None, max_length=100)


BookingPhase = Literal["booked", "held", "released", "cancelled", "failed"]


class Booking(Message):
    """The times of a hold, and how far it has got through them."""

    domain: str
    drain: bool
    reason: str
    author: str
    grace: float | None
    at: float | None
    """When the domain must be empty, or without `drain`, when the hold begins."""
    until: float | None
    booked_at: float
    phase: BookingPhase = "booked"
    released_at: float | None = None
    failure: str = ""


class ReleaseRequest(Body):
    """The held domain to release, and why."""

    domain: Domain
    reason: str = Field("", max_length=500)


class Moving(Message):
    """What a drain or a hold has set going, or would."""

    operation: str | None
    """None for a dry run."""
    nodes: list[str]
    grace_ends: float | None
    deadline: float | None
    moves: list[Move]


class Released(Message):
    """A domain whose hold has ended."""

    domain: str
    still_out: dict[str, list[str]]
    """The nodes that other owners keep out of service, with those owners."""


class HoldEnd(Message):
    """The intent that a release leaves for the hold's workflow."""

    cut_short: bool = False
    """It was to be drained, and was not known to be empty."""


class DrainEnd(Message):
    """The intent that a finished drain leaves for its hold."""

    unconfirmed: str = ""
    """Why the node did not itself confirm that it is empty."""


class DrainOutcome(Outcome, DrainEnd):
    """How a drain ended, and whether its node confirmed that."""


class Leftovers(Message):
    """A node's own answer to whether it is empty."""

    found: list[Sentence] = Field(default_factory=list, max_length=256)


HoldState = Literal["held", "draining", "relabelled", "empty"]


class HoldView(Message):
    """A hold, and how far its domain is from being empty."""

    reason: str
    author: str
    since: float
    drain: bool
    state: HoldState
    """Only `empty` is safe to power off. `relabelled`: nodes have left it by their labels alone, and may serve."""


class DomainView(DomainDraw):
    """A rack, feed or other domain, with its power and its hold."""

    hold: HoldView | None
    booking: Booking | None = None


class Status(Seen):
    """How far an operation has got, as its workflow reads it from the store."""

    words: str
    ended: bool = False
    failed: bool = False
    cancelled: bool = False
    facts: dict[str, str] = Field(default_factory=dict)
    """For Temporal's web UI, by their labels: who asked, why, and how to end it."""
    read_at: float | None = None
    """By the clock that `due` goes by, which need not be Temporal's."""
    due: float | None = None
    """The next moment at which the planner must look again."""


class DrainStatus(Status):
    """How far a drain has got. `ended` goes by the store. If `to_confirm`, the workflow still asks the node."""

    to_confirm: bool = False
    unconfirmed: str = ""
    """Why the node cannot be asked."""
    past_deadline: bool = False


class HoldStatus(Status):
    """How far a hold has got."""

    to_drain: list[str] = Field(default_factory=list)
    """The nodes whose drains have yet to start."""


class BookingStatus(Status):
    """Where a booked hold stands."""

    phase: BookingPhase | None = None
    is_due: bool = False
    """The time of its next step has come."""


class Signalled(Message):
    """A command that reached a workflow as a signal, from Temporal's web UI or CLI."""

    to: Ref
    name: str
    run: str | None = None
    """The run that received it, which may have continued as new since."""
    number: int
    """Its place among that run's signals of that name, from 0."""
    argument: Any = None


READ_DRAIN: Call[Ref, DrainStatus] = Call("read_drain", "Read what is left on the node", DrainStatus)
CONFIRM_EMPTY: Call[Ref, Leftovers] = Call("confirm_empty", "Confirm that nothing is left", Leftovers)
FINISH_DRAIN: Call[DrainOutcome, bool] = Call("finish_drain", "Record the outcome", bool)
READ_HOLD: Call[Ref, HoldStatus] = Call("read_hold", "Read how far the hold has got", HoldStatus)
READ_BOOKING: Call[Ref, BookingStatus] = Call("read_booking", "Read the hold's times", BookingStatus)
BEGIN_HOLD: Call[Ref, None] = Call("begin_hold", "Hold the domain")
END_HOLD: Call[Ref, None] = Call("end_hold", "Release the domain")
RESTORE_SPREAD: Call[Ref, None] = Call("restore_spread", "Start a rebalancing")
READ_FACILITY: Call[Ref, Status] = Call("read_facility", "Read what is held", Status)
WAKE_PLANNER: Call[Ref, None] = Call("wake_planner", "Have the planner look again")
HANDLE_SIGNAL: Call[Signalled, str] = Call("handle_signal", "Run the signal's command", str)
