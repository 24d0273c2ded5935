"""What the planner can say about a fleet, besides the plan. Power is in watts."""

from typing import Literal

from pydantic import Field

from llmgw.proto.base import Message


class Place(Message):
    """A node, and the GPUs that a shard has on it."""

    node: str
    gpus: list[int] = Field(default_factory=list)


class Reason(Message):
    """Says why one rule turned nodes down."""

    rule: str
    domain: str | None = None
    count: int
    """How many nodes the rule turned down."""
    detail: str


class Move(Message):
    """One step of a dry run."""

    action: Literal["start", "stop", "move", "unplaced", "blocked"]
    model: str
    replica: str | None = None
    """The one that is stopped or moved."""
    leaves: list[Place] = Field(default_factory=list)
    goes_to: list[Place] = Field(default_factory=list)
    at: float | None = None
    """For a replica with nowhere to go: when it is stopped."""
    reason: str

    @property
    def is_shortfall(self) -> bool:
        """Whether a replica is lost, finds no place or cannot leave. Previews show such steps first."""
        return self.action in ("stop", "unplaced", "blocked")


class Placed(Message):
    """Explains why one replica is where it is."""

    replica: str | None
    """None for one that the next plan starts."""
    shards: list[Place]
    profile: int | None
    """Its position in the model's profiles, from 1."""
    candidates: int
    """How many nodes could take it."""
    why: str
    rejections: list[Reason]


class NotPlaced(Message):
    """Explains why one replica has no place."""

    model: str
    rejections: list[Reason]
    waits: bool = False
    """It gets a place once replicas that are stopping have gone."""


class Explanation(Message):
    """Explains the placement of all of one model's replicas."""

    model: str
    wanted: int
    placed: list[Placed]
    unplaced: list[NotPlaced]


class Headroom(Message):
    """Says how many more replicas of a model fit, and which single failures it would not survive."""

    model: str
    replicas: int
    more: int | None
    """How many more fit, with nothing preempted. None when nothing limits them."""
    limited_by: list[Reason]
    would_not_survive: list[str]
    """Each rack or PDU whose loss would leave the model with no replica running."""


class DomainDraw(Message):
    """Compares what one domain draws with its cap."""

    domain: str
    nodes: list[str]
    declared: float
    derived: float
    measured: float | None
    draw: float
    """What counts against the cap."""
    cap: float | None
    usable: float | None
    """The cap less the margin."""
    unknown: list[str] = Field(default_factory=list)
    """Nodes whose draw is known only in part."""
