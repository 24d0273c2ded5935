"""`plan`: what to start and what to stop. It keeps nothing between calls."""

from collections import Counter
from itertools import groupby
from typing import NamedTuple

from llmgw.placement import drains, surplus, updates
from llmgw.placement.model_replicas import ModelReplicas
from llmgw.placement.plan_in_progress import Indexes, PlanInProgress
from llmgw.placement.rejections import Survey
from llmgw.proto.fleet import Fleet, Plan, Unplaced
from llmgw.proto.models import Profile

SMALL_FLEET = 64
ATTEMPTS = 6


def plan(fleet: Fleet, now: float) -> Plan:
    return concluded(decide(fleet, now))


def concluded(decided: PlanInProgress) -> Plan:
    unplaced = unplaced_in(decided)
    leaving = drains.conclude(decided)
    stops = sorted(decided.stops, key=lambda stop: stop.replica)
    return Plan(tuple(decided.starts), tuple(stops), tuple(unplaced), tuple(leaving), _wake_at(decided))


def decide(fleet: Fleet, now: float, indexes: Indexes | None = None) -> PlanInProgress:
    """Everything but the stops at the end of a grace.

    Where models compete for a small fleet, one bad turn wastes much of it. So those that came short are let go
    earlier a few times, and the attempt that puts most GPUs to use is kept.
    """
    boosts: Counter[str] = Counter()
    best = plan = _attempt(PlanInProgress(fleet, now, indexes), boosts)
    for _ in range(ATTEMPTS - 1 if len(fleet.nodes) <= SMALL_FLEET else 0):
        short = [replicas for replicas in plan.by_model.values() if replicas.unplaced]
        if not short or not best.starts or not _only_starts(best):
            break
        next_up = min(short, key=lambda each: (boosts[each.model.name], _turn(each, boosts)))
        boosts[next_up.model.name] = boosts.total() + 1
        plan = _attempt(PlanInProgress(fleet, now), boosts)
        if _only_starts(plan) and _use(plan) > _use(best):
            best = plan
    return best


def _only_starts(plan: PlanInProgress) -> bool:
    return not plan.stops and len(plan.booked) == len(plan.starts)


def _use(plan: PlanInProgress) -> list[int]:
    """GPUs used by the new replicas of each priority, the highest first."""
    use = dict.fromkeys(sorted((model.priority for model in plan.fleet.models), reverse=True), 0)
    for start in plan.starts:
        use[plan.by_model[start.model].model.priority] += start.profile.gpu_count * len(start.shards)
    return list(use.values())


def _attempt(plan: PlanInProgress, boosts: Counter[str]) -> PlanInProgress:
    surplus.settle(plan)
    in_turn = sorted(plan.by_model.values(), key=lambda replicas: _turn(replicas, boosts))
    for replicas in in_turn:
        if replicas.model.made_room and replicas.missing > 0:
            for version in drains.versions_for(replicas):
                if plan.place(replicas, version):
                    break
    for _, group in groupby(in_turn, key=lambda replicas: replicas.model.priority):
        peers = list(group)
        # A replica that is missing comes before one that would only run beside another.
        for step in _place_or_preempt, drains.advance, updates.advance:
            for replicas in peers:
                step(plan, replicas)
    return plan


class _Smallness(NamedTuple):
    """Ranks profiles, the largest first: small replicas fit the gaps that large ones leave, and not the reverse."""

    minus_whole_gpus: int
    minus_gpus_per_node: int
    minus_gpu_memory: int
    power: float
    minus_memory: int


class _Turn(NamedTuple):
    """Ranks models for their turn at the capacity. The lowest goes first.

    Among equals that is a model that is or was just being updated, to get back the room that it freed.
    """

    minus_priority: int
    up_to_date: bool
    age_of_update: float
    minus_boost: int
    smallness: list[_Smallness]
    name: str


def _smallness(profile: Profile) -> _Smallness:
    return _Smallness(
        minus_whole_gpus=-profile.gpu_count * profile.nodes if profile.gpu_memory is None else 0,
        minus_gpus_per_node=-profile.gpu_count,
        minus_gpu_memory=-(profile.gpu_memory or 0),
        power=profile.power or 0,
        minus_memory=-(profile.memory or 0),
    )


def _turn(replicas: ModelReplicas, boosts: Counter[str]) -> _Turn:
    model = replicas.model
    newest = max((each.created_at for each in replicas.serving), default=-1.0) if model.version > 1 else -1.0
    return _Turn(
        minus_priority=-model.priority,
        up_to_date=not (replicas.on_trial or replicas.outdated),
        age_of_update=-newest,
        minus_boost=-boosts[model.name],
        smallness=[_smallness(profile) for profile in model.profiles[:1]],
        name=model.name,
    )


def _place_or_preempt(plan: PlanInProgress, replicas: ModelReplicas) -> None:
    if replicas.missing <= 0:
        return
    spared = len(replicas.lost) if plan.split else 0
    *trial, proven = drains.versions_for(replicas)
    for version in trial:
        if not plan.place(replicas, version) and replicas.missing > spared:
            plan.preempt(replicas, version)
    plan.place(replicas, proven, replicas.missing)
    plan.preempt(replicas, proven, replicas.missing - spared)
    replicas.unplaced = [proven] * replicas.missing


def unplaced_in(plan: PlanInProgress) -> list[Unplaced]:
    survey = Survey(plan.capacity, plan.fleet)
    found = []
    for name, replicas in plan.by_model.items():
        # A drain's replacement is not one of the model's replicas yet; `Plan.leaving` speaks for it.
        replacing = replicas.draining and replicas.missing < 0
        for replica in replicas.waiting[:-1] if replacing else replicas.waiting:
            found.append(Unplaced(name, survey.of([replica.profile]), waits=True))
        short = replicas.unplaced
        if replicas.update_stuck:
            found.append(
                Unplaced(name, survey.of(replicas.model.profiles), needs_consent=replicas.needs_consent)
            )
            short = short[1:]
        if short:
            found += [Unplaced(name, survey.of(short[0].profiles))] * len(short)
    return found


def _wake_at(plan: PlanInProgress) -> float | None:
    times = []
    for replicas in plan.by_model.values():
        if replicas.model.replicas:
            times += [failure.retry_at for failure in replicas.latest.failures + replicas.proven.failures]
        for replica in replicas.serving + replicas.lost if replicas.drains else ():
            if drain := replicas.drains.get(replica.id):
                times += [drain.deadline, *(claim.grace_ends or 0.0 for claim in drain.claims)]
    return min((time for time in times if plan.now < time < float("inf")), default=None)
