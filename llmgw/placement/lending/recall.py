"""Choosing the nodes to take back when the models lack room."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from enum import IntEnum
from math import inf
from typing import NamedTuple

from llmgw.placement.lending.room import Outcome, Room, Shortage
from llmgw.placement.lending.situation import Situation
from llmgw.proto.slurm_auto import Decision
from llmgw.util.readable import count, few, format_duration


class _Harm(IntEnum):
    """What taking a node back does to Slurm's jobs."""

    NONE_YET = 0
    NONE = 1
    REQUEUES = 2
    ENDS_OR_WAITS = 3


class _Cost(NamedTuple):
    """Ranks lent nodes. The lowest is taken back first."""

    harm: _Harm
    amount: float
    """The GPU-seconds of work that are lost, or else when the last job that must be waited for ends."""
    node: str


def _work_lost(seen: Situation, node: str) -> float:
    return sum(max(job.gpus, 1) * max(seen.now - job.started_at, 0) for job in seen.jobs.get(node, ()))


def _cost(seen: Situation, node: str) -> _Cost:
    jobs = seen.jobs.get(node, ())
    if seen.members[node].phase == "lending":
        return _Cost(_Harm.NONE_YET, 0, node)
    if seen.must_wait_for_jobs(node):
        return _Cost(_Harm.ENDS_OR_WAITS, max(j.ends_by or inf for j in jobs if not j.can_requeue), node)
    if not all(job.can_requeue for job in jobs):
        return _Cost(_Harm.ENDS_OR_WAITS, _work_lost(seen, node), node)
    return _Cost(_Harm.REQUEUES if jobs else _Harm.NONE, _work_lost(seen, node), node)


def _fewest(candidates: Sequence[str], shortage: Callable[[Sequence[str]], Shortage]) -> list[str]:
    """The earliest candidates that do as much good as all of them would."""
    present = shortage([])
    if not candidates or not any(present):
        return []
    if not any(shortage(candidates[:1])):
        return [candidates[0]]
    best = shortage(candidates)
    if best >= present:
        return []
    size = bisect_left(range(len(candidates)), True, key=lambda size: shortage(candidates[:size]) <= best)
    chosen = list(candidates[:size])
    # The last one is needed. Those before it may be of no use to the model that is short.
    for node in reversed(chosen[:-1]):
        others = [each for each in chosen if each != node]
        if shortage(others) <= best:
            chosen = others
    return chosen


def choose(seen: Situation, room: Room, away: set[str], late: set[str]) -> list[Decision]:
    """`late` are those of `away` that have been recalled, and that nobody can count on soon."""
    lent = [
        node
        for node, member in seen.members.items()
        if node in away and member.by_demand and not member.has_notice and not seen.nodes[node].silent
    ]
    ranked = sorted(lent, key=lambda node: _cost(seen, node))

    def for_replicas(back: set[str]) -> Shortage:
        return room.without(away - back, "trimmed").shortage._replace(spare=0)

    def for_all(back: Sequence[str]) -> Shortage:
        if seen.unknown:
            return for_replicas(set(back))
        return room.without(away.difference(back), "trimmed").shortage

    quick = _fewest([node for node in ranked if not seen.must_wait_for_jobs(node)], for_all)
    # These come back only when their jobs end, so no more are closed to new jobs than the replicas need.
    # Their other jobs get notice once those have ended.
    slow = _fewest(
        [node for node in ranked if seen.must_wait_for_jobs(node) and node not in late],
        lambda back: for_replicas({*quick, *late, *back}),
    )
    if not quick and not slow:
        return []
    lack = _lack_in_words(room, room.without(away, "trimmed"))
    return [
        Decision(
            at=seen.now,
            action="recall" if node in quick else "return",
            nodes=[node],
            reason=f"{lack}; {_cost_in_words(seen, node)}",
        )
        for node in quick + slow
    ]


def _lack_in_words(room: Room, outcome: Outcome) -> str:
    if outcome.unplaced:
        return few([f"{name} has no room for {count(n, 'replica')}" for name, n in outcome.unplaced.items()])
    return f"the spare is down to {outcome.free} of {count(room.spare, 'GPU')}"


def _cost_in_words(seen: Situation, node: str) -> str:
    jobs = seen.jobs.get(node, [])
    if seen.queue.error:
        return f"its jobs get {format_duration(seen.settings.notice)} of notice"
    if not jobs:
        return "it runs no job"
    requeued = sum(job.can_requeue for job in jobs)
    if seen.must_wait_for_jobs(node):
        return f"it waits for {count(len(jobs) - requeued, 'job')} that cannot be requeued"
    fates = [f"{count(requeued, 'job')} to requeue"] if requeued else []
    if others := len(jobs) - requeued:
        fates.append(f"{count(others, 'job')} to cancel")
    return f"it has {' and '.join(fates)}, with {_work_lost(seen, node) / 3600:.1f} GPU-hours of work so far"
