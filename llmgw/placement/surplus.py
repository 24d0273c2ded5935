"""What is stopped whatever the room: replicas that are replaced, too many, or past their deadline."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

from llmgw.placement.model_replicas import Drain, ModelReplicas
from llmgw.placement.plan_in_progress import PlanInProgress
from llmgw.placement.spread import most_crowded
from llmgw.proto.fleet import Claim, Node, Replica


def _drain_of(node: Node) -> Drain | None:
    claims = tuple(claim for claim in node.claims if claim.effect == "drain")
    return Drain(claims, node.id) if claims else None


def _with_own_reason(drain: Drain | None, replica: Replica) -> Drain | None:
    """`must_leave` acts as one more claim, on this replica alone, with no deadline and no time to wait."""
    if (order := replica.must_leave) is None:
        return drain
    claim = Claim("replica", "drain", grace_ends=None if order.keeps == "all" else 0.0, keeps=order.keeps)
    if drain:
        return drain._replace(claims=(*drain.claims, claim))
    return Drain((claim,), replica.shards[0].node, order.reason)


def settle(plan: PlanInProgress) -> None:
    """Sorts each model's replicas into `plan.by_model`, and stops those that do not stay."""
    drains = {node.id: drain for node in plan.fleet.nodes if node.claims and (drain := _drain_of(node))}
    for replica in sorted(plan.fleet.replicas, key=lambda replica: (replica.created_at, replica.id)):
        if replica.phase in ("stopping", "failed"):
            plan.wind_down(replica)
        elif (replicas := plan.by_model.get(replica.model)) is None:
            plan.stop(replica, "its model is deleted")
        elif len(plan.capacity.hosts_of(replica.shards)) < len(replica.shards):
            plan.stop(replica, "its node is gone")
        else:
            drain = None
            if found := drains and [drains[shard.node] for shard in replica.shards if shard.node in drains]:
                drain = Drain(tuple(claim for each in found for claim in each.claims), found[0].node)
            if drain := _with_own_reason(drain, replica):
                replicas.drains[replica.id] = drain
            _enrol(plan, replicas, replica)
    for replicas in plan.by_model.values():
        _trim_serving(plan, replicas)
        _trim_loading(plan, replicas)
        _trim_lost(plan, replicas)


def lost_stops_at(plan: PlanInProgress, drain: Drain) -> float:
    """A replica on a silent node may only be cut off, and the node could not confirm a stop anyway."""
    return drain.deadline if drain.node in plan.silent else drain.due


def _enrol(plan: PlanInProgress, replicas: ModelReplicas, replica: Replica) -> None:
    drain = replicas.drains.get(replica.id)
    if drain and replica.phase != "serving":
        plan.stop(replica, f"{drain.reason}, and it does not serve yet", "drain")
    elif drain and drain.deadline <= plan.now:
        plan.stop(replica, f"the deadline for draining {drain.node} has passed", "drain")
    elif drain and not replica.answers and lost_stops_at(plan, drain) <= plan.now:
        plan.stop(replica, f"{drain.reason}, and it does not answer", "drain")
    elif not replica.answers:
        replicas.lost.append(replica)
    else:
        (replicas.serving if replica.phase == "serving" else replicas.loading).append(replica)


def _trim_serving(plan: PlanInProgress, replicas: ModelReplicas) -> None:
    extra = len(replicas.serving) - replicas.model.replicas
    if extra <= 0:
        return
    old, current = replicas.outdated, replicas.staying(replicas.model.version)
    serving = [replica for replica in current if replica.phase == "serving"]
    capacity = plan.capacity
    order = chain(
        replicas.draining, most_crowded(capacity, old, current), most_crowded(capacity, serving, ())
    )
    victims = _victims(replicas, order, extra) if replicas.model.replicas else list(replicas.serving)
    # Of a scale-down's victims, none has a replacement.
    replaced = extra == 1 and replicas.model.replicas
    for replica in victims:
        drain = replicas.drains.get(replica.id)
        if replaced and drain and drain.own_reason:
            plan.stop(replica, f"replaced, because {drain.own_reason}", "replaced")
        elif replaced and drain:
            plan.stop(replica, f"moved off {drain.node}, which is draining", "replaced")
        elif replaced and serving and replica.version != replicas.model.version:
            plan.stop(replica, f"replaced by version {replicas.model.version}", "replaced")
        else:
            plan.stop(replica, "scaled down")


def _victims(replicas: ModelReplicas, order: Iterable[Replica], extra: int) -> list[Replica]:
    """Those that restart go first. If a healthy one is to make way for such a replica, both stay for now."""
    if replicas.healthy == len(replicas.serving):
        return list(islice(order, extra))
    ranked = sorted(order, key=lambda each: not each.restarting)
    leaving = replicas.draining + replicas.outdated
    successors = [each for each in ranked if each.restarting and each not in leaving]
    if successors and not all(each.restarting for each in leaving):
        ranked.remove(successors[0])
        extra -= 1
    return ranked[:extra]


def _trim_loading(plan: PlanInProgress, replicas: ModelReplicas) -> None:
    if not replicas.loading:
        return
    version = replicas.model.version
    wanted = version, replicas.proven.version
    for replica in [each for each in replicas.loading if each.version not in wanted]:
        plan.stop(replica, f"version {version} supersedes it")
    moving = bool(replicas.draining) or (
        bool(replicas.outdated or replicas.on_trial)
        and any(each.version == version for each in replicas.loading)
    )
    extra = len(replicas.serving) + len(replicas.loading) - replicas.model.replicas - moving
    if extra > 0:
        old = [each for each in replicas.loading if each.version != version]
        new = [each for each in replicas.loading if each.version == version]
        capacity = plan.capacity
        staying = [each for each in replicas.staying(version) if each.phase == "serving"]
        order = chain(most_crowded(capacity, old, replicas.serving), most_crowded(capacity, new, staying))
        for replica in list(islice(order, extra)):
            plan.stop(replica, "no longer needed")


class _Dispensability(NamedTuple):
    """Ranks the replicas that do not answer. The highest is stopped first."""

    drained: bool
    never_served: bool
    outdated: bool


def _trim_lost(plan: PlanInProgress, replicas: ModelReplicas) -> None:
    """One that does not answer may only be cut off, so it stays until another serves in its place."""
    if not replicas.lost:
        return
    version = replicas.model.version

    def rank(replica: Replica) -> _Dispensability:
        return _Dispensability(
            drained=replica.id in replicas.drains,
            never_served=replica.phase != "serving",
            outdated=replica.version != version,
        )

    best = sorted(replicas.lost, key=rank)
    for replica in best[max(0, replicas.model.replicas - len(replicas.serving)) :]:
        plan.stop(replica, "its node is silent", "replaced")
