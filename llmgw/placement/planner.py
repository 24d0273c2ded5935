"""`plan`: what to start and what to stop. It keeps nothing between calls."""

from collections import Counter
from itertools import groupby

from llmgw.placement import drains, surplus, updates
from llmgw.placement.draft import Draft
from llmgw.placement.rejections import Survey
from llmgw.placement.roster import Roster
from llmgw.proto.fleet import Fleet, Plan, Unplaced

SMALL_FLEET = 64
ATTEMPTS = 6


def plan(fleet: Fleet, now: float) -> Plan:
    draft = decide(fleet, now)
    unplaced = unplaced_in(draft)
    leaving = drains.conclude(draft)
    stops = sorted(draft.stops, key=lambda stop: stop.replica)
    return Plan(tuple(draft.starts), tuple(stops), tuple(unplaced), tuple(leaving), _wake_at(draft))


def decide(fleet: Fleet, now: float) -> Draft:
    """Everything but the stops at the end of a grace.

    Where models compete for a small fleet, one bad turn wastes much of it. So those that came short are let go
    earlier a few times, and the draft that puts most GPUs to use is kept.
    """
    boosts: Counter[str] = Counter()
    best = draft = _attempt(fleet, now, boosts)
    for _ in range(ATTEMPTS - 1 if len(fleet.nodes) <= SMALL_FLEET else 0):
        short = [roster for roster in draft.rosters.values() if roster.unplaced]
        if not short or not best.starts or not _only_starts(best):
            break
        boosts[min(short, key=lambda r: (boosts[r.model.name], _turn(r, boosts))).model.name] = (
            boosts.total() + 1
        )
        draft = _attempt(fleet, now, boosts)
        if _only_starts(draft) and _use(draft) > _use(best):
            best = draft
    return best


def _only_starts(draft: Draft) -> bool:
    return not draft.stops and len(draft.booked) == len(draft.starts)


def _use(draft: Draft) -> list[int]:
    """GPUs used by the new replicas of each priority, the highest first."""
    use = dict.fromkeys(sorted((model.priority for model in draft.fleet.models), reverse=True), 0)
    for start in draft.starts:
        use[draft.rosters[start.model].model.priority] += start.profile.gpu_count * len(start.shards)
    return list(use.values())


def _attempt(fleet: Fleet, now: float, boosts: Counter[str]) -> Draft:
    draft = Draft(fleet, now)
    surplus.settle(draft)
    rosters = sorted(draft.rosters.values(), key=lambda roster: _turn(roster, boosts))
    for roster in rosters:
        if roster.model.made_room and roster.missing > 0:
            any(draft.place(roster, version) for version in drains.versions_for(roster))
    for _, group in groupby(rosters, key=lambda roster: roster.model.priority):
        peers = list(group)
        # A replica that is missing comes before one that would only run beside another.
        for step in _fill, drains.advance, updates.advance:
            for roster in peers:
                step(draft, roster)
    return draft


def _turn(roster: Roster, boosts: Counter[str]) -> tuple[object, ...]:
    """Among equals, a model that is or was just being updated goes first, to get back the room that it freed.

    Then the largest go first, since small replicas fit the gaps that large ones leave and not the reverse.
    """
    model = roster.model
    updating = roster.on_trial or bool(roster.outdated)
    newest = max((each.created_at for each in roster.serving), default=-1.0) if model.version > 1 else -1.0
    size = [
        (
            -p.gpu_count * p.nodes * (p.gpu_memory is None),
            -p.gpu_count,
            -(p.gpu_memory or 0),
            (p.power or 0),
            -(p.memory or 0),
        )
        for p in model.profiles[:1]
    ]
    return -model.priority, not updating, -newest, -boosts[model.name], size, model.name


def _fill(draft: Draft, roster: Roster) -> None:
    if roster.missing <= 0:
        return
    spared = len(roster.lost) if draft.split else 0
    *trial, proven = drains.versions_for(roster)
    for version in trial:
        if not draft.place(roster, version) and roster.missing > spared:
            draft.preempt(roster, version)
    draft.place(roster, proven, roster.missing)
    draft.preempt(roster, proven, roster.missing - spared)
    roster.unplaced = [proven] * roster.missing


def unplaced_in(draft: Draft) -> list[Unplaced]:
    survey = Survey(draft.room, draft.fleet)
    found = []
    for name, roster in draft.rosters.items():
        # A drain's replacement is not one of the model's replicas yet; `Plan.leaving` speaks for it.
        beside = bool(roster.draining) and roster.missing < 0
        for replica in roster.waiting[: len(roster.waiting) - beside]:
            found.append(Unplaced(name, survey.of([replica.profile]), waits=True))
        short = roster.unplaced
        if roster.update_stuck:
            found.append(Unplaced(name, survey.of(roster.model.profiles), needs_consent=roster.needs_consent))
            short = short[1:]
        if short:
            found += [Unplaced(name, survey.of(short[0].profiles))] * len(short)
    return found


def _wake_at(draft: Draft) -> float | None:
    times = []
    for roster in draft.rosters.values():
        if roster.model.replicas:
            times += [failure.retry_at for failure in roster.latest.failures + roster.proven.failures]
        for replica in roster.serving + roster.lost if roster.drains else ():
            if drain := roster.drains.get(replica.id):
                times += [drain.deadline, *(claim.grace_ends or 0.0 for claim in drain.claims)]
    return min((time for time in times if draft.now < time < float("inf")), default=None)
