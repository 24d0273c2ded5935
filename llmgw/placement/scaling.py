"""How many replicas a model with a range should have. Where they go is the planner's business."""

from dataclasses import dataclass
from math import ceil

from llmgw.proto.models import ReplicaRange
from llmgw.proto.traffic import Trend
from llmgw.util.readable import format_duration

COMFORT = 0.75
"""It shrinks only to a size that would be at most this full. Between that and full, nothing moves."""


@dataclass(frozen=True)
class Situation:
    """What the scaler knows of one model when it decides."""

    limits: ReplicaRange
    least: int
    """`min`, or `keep_serving` where that is more."""
    replicas: int
    target: int
    """Requests at a time for each replica."""
    load: int
    """Requests at a time, running or waiting, at the gateways that are heard."""
    known_since: float | None
    """Since when every gateway has been heard. None means that the load may be any higher."""
    unsettled: bool = False
    """A replica is loading: for growth, an update, a drain or a crash."""


@dataclass(frozen=True)
class Decision:
    """The size that the scaler gives a model, and what it must remember for its next look."""

    replicas: int
    trend: Trend | None = None
    why: str = ""


def in_use(seen: Situation, decision: Decision) -> int:
    """How many of the model's replicas its load fills. The others are slack."""
    return min(max(ceil(seen.load / seen.target), seen.least), decision.replicas)


def decide(seen: Situation, trend: Trend | None, now: float) -> Decision:
    """`trend` is the last decision's."""
    limits, have = seen.limits, seen.replicas
    if not have and seen.load and limits.max:
        return Decision(1, why="a request is waiting")

    def size_for(load: int, fullness: float) -> int:
        return min(max(ceil(load / (seen.target * fullness)), seen.least), limits.max)

    if size_for(seen.load, 1) > have:
        rising, wait, fullness, earliest = True, limits.up_after, 1.0, 0.0
    elif size_for(seen.load, COMFORT) < have and seen.known_since is not None and not seen.unsettled:
        rising, wait, fullness, earliest = False, limits.down_after, COMFORT, seen.known_since
    else:
        return Decision(have)

    if trend is None or trend.rising != rising or not earliest <= trend.since <= now:
        trend = Trend(rising=rising, since=now, load=seen.load)
    # It moves only as far as the whole wait bears out.
    load = min(trend.load, seen.load) if rising else max(trend.load, seen.load)
    if now - trend.since < wait:
        return Decision(have, trend.model_copy(update={"load": load}))
    had = (
        f"{load} or {'more' if rising else 'fewer'} requests at a time; the target is {seen.target} a replica"
    )
    why = f"for {format_duration(wait)} it had {had if load else 'no requests'}"
    return Decision(size_for(load, fullness), why=why)
