"""Moving replicas that must leave, mostly off draining nodes, and deciding what becomes of those that cannot move.

A replica whose replacement fails is stopped only by a deadline. One with nowhere to go is also stopped when a
grace ends, if its model then keeps as many replicas as that claim promises.
"""

from collections.abc import Iterator
from math import inf

from llmgw.placement.model_replicas import Drain, ModelReplicas
from llmgw.placement.plan_in_progress import PlanInProgress
from llmgw.placement.preemption import Eviction
from llmgw.placement.rejections import Survey, in_words
from llmgw.placement.scorers import failures
from llmgw.placement.search import places
from llmgw.placement.spread import Spread, most_crowded
from llmgw.placement.surplus import lost_stops_at
from llmgw.proto.fleet import Fallback, Keeps, Leaving, Replica

_FAILED = "its replacement has failed"


def versions_for(replicas: ModelReplicas) -> list[Fallback]:
    """A replica that must be started anyway is the new version's trial, unless that has failed before."""
    if replicas.on_trial and replicas.may_try and not replicas.model.failures:
        return [replicas.latest, replicas.proven]
    return [replicas.proven]


def advance(plan: PlanInProgress, replicas: ModelReplicas) -> None:
    """Starts the next replacement, once the last move is over."""
    if not replicas.drains or not replicas.draining or replicas.missing != 0 or replicas.winding_down:
        return
    drain = replicas.drains[replicas.draining[0].id]
    for version in versions_for(replicas):
        if plan.place(replicas, version):
            return
        if eviction := _eviction(plan, replicas, version, drain):
            plan.evict(replicas, version, eviction)
            return


def _eviction(
    plan: PlanInProgress, replicas: ModelReplicas, version: Fallback, drain: Drain
) -> Eviction | None:
    """Room for a replacement by preemption, which takes no model below what the drain must keep serving."""
    # A priority is a request to stop lower ones, so it needs no grace.
    promises: list[Keeps] = ["keep_serving" if c.keeps == "all" else c.keeps for c in drain.claims]
    spared: set[str] = set()
    while preemption := plan.preemption(replicas, version, spared):
        if (eviction := preemption.find(version.profiles)) is None:
            return None
        if not (needed := _must_stay(plan, eviction, promises)):
            return eviction
        spared.update(needed)
    return None


def _must_stay(plan: PlanInProgress, eviction: Eviction, promises: list[Keeps]) -> list[str]:
    """The victims that their models cannot spare, or whose own successors would preempt such replicas."""
    needed = []
    for name in sorted({victim.model for victim in eviction.victims}):
        other = plan.by_model[name]
        own = [victim for victim in eviction.victims if victim.model == name]
        preemption = plan.preemption(other, other.proven)
        further = preemption and preemption.find(other.proven.profiles)
        if further and _must_stay(plan, further, promises):
            needed += [victim.id for victim in own]
        else:
            spare = max(0, other.healthy - min(map(other.floor, promises)))
            needed += [victim.id for victim in own if victim.phase == "serving"][spare:]
    return needed


def conclude(plan: PlanInProgress) -> list[Leaving]:
    """Plays the remaining moves through in `plan.later`, which is good for nothing else afterwards."""
    by_priority = sorted(plan.by_model.values(), key=lambda replicas: -replicas.model.priority)
    queues = {replicas: replicas.draining for replicas in by_priority if replicas.drains}
    leaving: list[Leaving] = []
    if any(queues.values()):
        leaving += _finish_moves_under_way(plan, queues)
    # One model's move can free the power that another's needs, so go round until nobody gets further.
    while moved := [each for replicas, queue in queues.items() for each in _rehearse(plan, replicas, queue)]:
        leaving += moved
    for replicas, queue in queues.items():
        leaving += _stuck(plan, replicas, queue)
        for replica in replicas.lost:
            if drain := replicas.drains.get(replica.id):
                why = "it does not answer, and nothing serves in its place yet"
                leaving.append(Leaving(replica.id, why, _moment(plan, lost_stops_at(plan, drain))))
    return sorted(leaving, key=lambda each: each.replica)


def _moment(plan: PlanInProgress, time: float) -> float | None:
    return None if time == inf else max(time, plan.now)


def _waiting(
    plan: PlanInProgress, replicas: ModelReplicas, replica: Replica, why: str, *, blocked: bool
) -> Leaving:
    """For a replica that only a deadline stops."""
    return Leaving(replica.id, why, _moment(plan, replicas.drains[replica.id].deadline), blocked)


def _move_in_words(replicas: ModelReplicas, failed: bool) -> str:
    if not replicas.loading:
        return f"it waits for {', '.join(each.id for each in replicas.serving if each.restarting)} to restart"
    nodes = ", ".join(shard.node for shard in replicas.loading[-1].shards)
    doing = "waits for room" if replicas.waiting else "is loading"
    who = f"{_FAILED}, and another" if failed else "its replacement"
    return f"{who} {doing} on {nodes}"


def _finish_moves_under_way(
    plan: PlanInProgress, queues: dict[ModelReplicas, list[Replica]]
) -> Iterator[Leaving]:
    for replicas in plan.by_model.values():
        if len(replicas.serving) + len(replicas.loading) <= replicas.model.replicas:
            continue
        if queue := queues.get(replicas):
            failed = replicas.fails(replicas.proven)
            yield _waiting(plan, replicas, queue[0], _move_in_words(replicas, failed), blocked=failed)
            plan.expect_gone(queue.pop(0))
        elif old := next(
            most_crowded(plan.capacity, replicas.outdated, replicas.staying(replicas.model.version)), None
        ):
            plan.expect_gone(old)


def _rehearse(plan: PlanInProgress, replicas: ModelReplicas, queue: list[Replica]) -> Iterator[Leaving]:
    """Takes those off the queue that will find a place."""
    if not queue or replicas.missing > 0 or replicas.fails(replicas.proven):
        return
    versions = versions_for(replicas)
    while queue and any(_reserve(plan, replicas, each, replicas.drains[queue[0].id]) for each in versions):
        replica = queue.pop(0)
        plan.expect_gone(replica)
        why = "it waits its turn: a model moves one replica at a time"
        yield _waiting(plan, replicas, replica, why, blocked=False)


def _reserve(plan: PlanInProgress, replicas: ModelReplicas, version: Fallback, drain: Drain) -> bool:
    capacity = plan.later
    spread = Spread(capacity, replicas.staying(version.version))
    failed = failures.by_node(version.failures)
    if found := next(places(capacity, version.profiles, spread, failed, None, version.have_weights), None):
        capacity.reserve(*found)
        return True
    if eviction := _eviction(plan, replicas, version, drain):
        for victim in eviction.victims:
            plan.expect_gone(victim)
        capacity.reserve(eviction.profile, eviction.shards)
    return bool(eviction)


def _obstacle(plan: PlanInProgress, replicas: ModelReplicas) -> str | None:
    """Why no grace may stop this model's replicas, though they find no place.

    A failure can take the place with it, as when the node turns unhealthy, so it is asked about first.
    """
    if replicas.fails(replicas.proven) or replicas.fails(replicas.latest):
        return _FAILED
    newest = max(each.created_at for each in replicas.serving)
    if any(each.model == replicas.model.name and each.created_at > newest for each in plan.unanswering):
        return "its replacement is on a node that has gone silent"
    # Once it is stopped, its successor is a missing replica, which preempts whatever it can.
    preemption = plan.preemption(replicas, replicas.proven)
    if eviction := preemption and preemption.find(replicas.proven.profiles):
        names = ", ".join(sorted({victim.model for victim in eviction.victims}))
        return f"it fits only by preempting {names}, which would leave a model with too few replicas"
    return None


def _stuck(plan: PlanInProgress, replicas: ModelReplicas, queue: list[Replica]) -> Iterator[Leaving]:
    """Stops those with no place that a grace allows, and says what the others wait for."""
    if not queue:
        return
    if obstacle := _obstacle(plan, replicas):
        yield from (_waiting(plan, replicas, replica, obstacle, blocked=True) for replica in queue)
        return
    nowhere = f"it has nowhere to go ({in_words(Survey(plan.later).of(replicas.proven.profiles))})"
    quiet, left = not replicas.loading and not replicas.winding_down, replicas.healthy
    # Before any stop, since each of those frees power.
    fitting = {replica.id for replica in queue if _fits_once_stopped(plan, replicas, replica)}
    for replica in queue:
        drain, fits = replicas.drains[replica.id], replica.id in fitting
        why = f"{nowhere} while it runs" if fits else nowhere
        serving = left + 1 if replica.restarting else left
        ends = _grace_end(replicas, drain, serving)
        if ends == inf:
            if drain.grace_ends < inf or not drain.own_reason:
                why += f", and {_kept_by(replicas, serving)}"
            yield _waiting(plan, replicas, replica, why, blocked=True)
            continue
        # Of those that come back, stopping all together would be an outage, where one after the other is not.
        stop_now = ends <= plan.now and (quiet or not fits)
        if stop_now:
            own = replica.must_leave and replica.must_leave.keeps != "all" and replica.must_leave.reason
            cause = own or f"the grace for draining {drain.node} has ended"
            plan.stop(replica, f"{cause}, and {why}", "drain")
        else:
            yield Leaving(replica.id, why, _moment(plan, min(ends, drain.deadline)))
        if fits:
            quiet = False
        if (stop_now or not fits) and not replica.restarting:
            left -= 1


def _grace_end(replicas: ModelReplicas, drain: Drain, serving: int) -> float:
    """The first grace that may stop one of this many serving replicas."""
    allowed = [claim.grace_ends for claim in drain.claims if serving > replicas.floor(claim.keeps)]
    return min((moment for moment in allowed if moment is not None), default=inf)


def _kept_by(replicas: ModelReplicas, serving: int) -> str:
    if serving <= replicas.floor("keep_serving"):
        return f"{replicas.model.name} has keep_serving {replicas.model.keep_serving}"
    if serving == 1:
        return f"it is the last replica of {replicas.model.name}"
    return "no --grace was given"


def _fits_once_stopped(plan: PlanInProgress, replicas: ModelReplicas, replica: Replica) -> bool:
    capacity = plan.later
    hosts = capacity.hosts_of(replica.shards)
    held = all(replica.id in host.loads for host in hosts) and plan.can_free(replica)
    if not held or not any(host.caps or capacity.is_open(host) for host in hosts):
        return False
    with capacity.without([replica]):
        return any(places(capacity, replicas.proven.profiles, Spread(capacity), {}))
