"""Which replicas should move so that their models are spread again. The planner then chooses where they go."""

from dataclasses import replace
from typing import NamedTuple

from llmgw.placement import dry_run, planner
from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.model_replicas import ModelReplicas
from llmgw.placement.search import places
from llmgw.placement.spread import Spread, most_crowded
from llmgw.proto.fleet import Fleet, MustLeave, Replica
from llmgw.proto.insight import Move

REASON = "it spreads its model better elsewhere"


class _Unevenness(NamedTuple):
    """Ranks the layouts of one model by sums of squares, which are lowest when it is spread evenly."""

    racks_and_feeds: int
    nodes: int

    @classmethod
    def of(cls, capacity: CapacityIndex, replicas: list[Replica]) -> "_Unevenness":
        spread = Spread(capacity, replicas)
        racks, feeds, nodes = (
            sum(n * n for n in each.values()) for each in (spread.racks, spread.feeds, spread.nodes)
        )
        return cls(racks + feeds, nodes)


def next_to_move(fleet: Fleet, now: float, since: float) -> list[Replica]:
    """At most one of each model. None that was made after `since` moves, so a rebalancing ends."""
    plan = planner.decide(fleet, now)
    settled = (replicas for replicas in plan.by_model.values() if _is_settled(replicas))
    return [replica for replicas in settled if (replica := _worth_moving(plan.capacity, replicas, since))]


def under_way(fleet: Fleet) -> list[str]:
    """The models of several replicas that will settle by themselves, since one of theirs is loading or stopping."""
    busy = {r.model for r in fleet.replicas if r.answers and r.phase in ("pending", "starting", "stopping")}
    return sorted(model.name for model in fleet.models if model.name in busy and model.replicas > 1)


def _is_settled(replicas: ModelReplicas) -> bool:
    """A model that is loading, failing, leaving a node or being updated is left alone."""
    busy = replicas.loading or replicas.lost or replicas.drains or replicas.outdated or replicas.on_trial
    return not busy and not replicas.fails(replicas.latest) and replicas.healthy == replicas.model.replicas


def _worth_moving(capacity: CapacityIndex, replicas: ModelReplicas, since: float) -> Replica | None:
    """Keeps the place that it finds, so that the next model does not count on it too."""
    old = [replica for replica in replicas.serving if replica.created_at <= since]
    new = [replica for replica in replicas.serving if replica.created_at > since]
    if (crowded := next(most_crowded(capacity, old, new), None)) is None:
        return None
    others, profiles = [each for each in replicas.serving if each is not crowded], replicas.model.profiles
    # Not to a profile that the model takes only for want of room, such as one on the CPU.
    as_good = profiles[: profiles.index(crowded.profile) + 1] if crowded.profile in profiles else profiles[:1]
    if (found := next(places(capacity, as_good, Spread(capacity, others), {}), None)) is None:
        return None
    successor = capacity.reserve(*found)
    if _Unevenness.of(capacity, [*others, successor]) < _Unevenness.of(capacity, replicas.serving):
        return crowded
    capacity.release(successor)
    return None


def moves(fleet: Fleet, now: float) -> list[Move]:
    """All that a rebalancing would make."""
    found: list[Move] = []
    while leaving := {replica.id for replica in next_to_move(fleet, now, now)}:
        marked = (replace(r, must_leave=MustLeave(REASON)) if r.id in leaving else r for r in fleet.replicas)
        outcome = dry_run.play(replace(fleet, replicas=tuple(marked)), now)
        found += [move for move in outcome.moves if move.replica in leaving]
        # Each round's stand-ins have the same names.
        named = (
            replace(r, id=f"{r.id}/{len(found)}") if r.created_at > now else r for r in outcome.fleet.replicas
        )
        fleet = replace(outcome.fleet, replicas=tuple(named))
    return found
