"""The next step of a rolling update."""

from llmgw.placement.model_replicas import ModelReplicas
from llmgw.placement.plan_in_progress import PlanInProgress
from llmgw.placement.preemption import Eviction
from llmgw.placement.scorers import failures
from llmgw.placement.search import places
from llmgw.placement.spread import Spread, most_crowded
from llmgw.proto.fleet import Replica


def advance(plan: PlanInProgress, replicas: ModelReplicas) -> None:
    """Starts one new replica beside the old ones, or else makes room for one."""
    model, latest = replicas.model, replicas.latest
    if not (replicas.outdated or replicas.on_trial) or not model.replicas:
        return
    if (
        not replicas.may_try
        or replicas.winding_down
        or len(replicas.serving + replicas.loading) > model.replicas
    ):
        return
    if plan.place(replicas, latest):
        if replicas.unplaced:
            replicas.unplaced.pop()
        return
    if replicas.healthy <= replicas.floor("last") < len(replicas.serving) and not model.may_interrupt:
        # It can spare one again once those that restart are back.
        return
    replicas.update_stuck = True
    # A version that has failed must not cost another replica, of any model, just to be tried again.
    if replicas.loading or (latest.failures and (replicas.on_trial or replicas.missing > 0)):
        return
    if plan.split and replicas.lost:
        return
    allowed = len(replicas.serving) > replicas.floor("last") or model.may_interrupt
    swap = _in_place_of_old(plan, replicas, preempting=False)
    if not (swap and allowed) and plan.preempt(replicas, latest):
        replicas.update_stuck = False
    elif (swap := swap or _in_place_of_old(plan, replicas, preempting=True)) and allowed:
        plan.stop(swap[0], f"to make room for version {model.version}", "update")
        plan.evict(replicas, latest, swap[1])
        replicas.update_stuck = False
    else:
        replicas.needs_consent = swap is not None


def _in_place_of_old(
    plan: PlanInProgress, replicas: ModelReplicas, *, preempting: bool
) -> tuple[Replica, Eviction] | None:
    latest, capacity = replicas.latest, plan.later
    preemption = plan.preemption(replicas, latest) if preempting else None
    if preempting and not preemption:
        return None
    current = replicas.staying(latest.version)
    spread, failed = Spread(capacity, current), failures.by_node(latest.failures)
    single = all(profile.nodes == 1 for profile in latest.profiles)
    for old in most_crowded(capacity, replicas.outdated, current):
        hosts = capacity.hosts_of(old.shards)
        if not plan.can_free(old) or any(capacity.over_cap(host) for host in hosts):
            continue
        # Nothing fitted before, so only nodes that gain from this stop need a look.
        gain = capacity.affected_by(old)
        with capacity.without([old]):
            if preemption:
                eviction = preemption.find(latest.profiles)
            else:
                found = next(
                    places(capacity, latest.profiles, spread, failed, gain if single else None), None
                )
                eviction = found and Eviction([], *found)
        if eviction:
            return old, eviction
    return None
