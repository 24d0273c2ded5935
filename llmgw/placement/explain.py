"""Why a model's replicas are where they are, and why others have no place."""

from collections.abc import Iterable

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Host
from llmgw.placement.model_replicas import ModelReplicas
from llmgw.placement.planner import decide, unplaced_in
from llmgw.placement.rejections import as_reasons, numbered, tally, verdicts
from llmgw.placement.spread import Spread
from llmgw.proto.fleet import Fleet, Replica, Shard
from llmgw.proto.insight import Explanation, NotPlaced, Place, Placed
from llmgw.proto.models import Profile
from llmgw.util.errors import NotFound, did_you_mean


def as_places(shards: Iterable[Shard]) -> list[Place]:
    return [Place(node=shard.node, gpus=list(shard.gpus)) for shard in shards]


def explain(fleet: Fleet, model: str, now: float) -> Explanation:
    """Each placed replica is judged as if it were placed again, with all the others where they are."""
    plan = decide(fleet, now)
    if (replicas := plan.by_model.get(model)) is None:
        raise NotFound(f"no model named {model!r} is placed here{did_you_mean(model, plan.by_model)}")
    capacity, planned = plan.capacity, {replica.id for replica in plan.booked}
    waiting = {replica.id for replica in replicas.waiting}
    running = [each for each in replicas.serving + replicas.loading + replicas.lost if each.id not in waiting]
    spread = Spread(capacity, running)
    known: dict[str, dict[Host, Objection | None]] = {}
    placed = []
    for replica in running:
        profiles = replicas.model.profiles if replica.version == replicas.model.version else ()
        number = profiles.index(replica.profile) + 1 if replica.profile in profiles else None
        tried: tuple[Profile, ...] = profiles[:number] if number else (replica.profile,)
        for profile in tried:
            if repr(profile) not in known:
                known[repr(profile)] = verdicts(capacity, profile, capacity.hosts.values())
        touched = capacity.affected_by(replica)
        with capacity.without([replica]):
            found = [tally(capacity, p, known[repr(p)] | verdicts(capacity, p, touched)) for p in tried]
        placed.append(
            Placed(
                replica=None if replica.id in planned else replica.id,
                shards=as_places(replica.shards),
                profile=number,
                candidates=len(capacity.hosts) - sum(rejection.count for rejection in found[-1]),
                why=_why(capacity, replicas, replica, spread),
                rejections=as_reasons(numbered(found)),
            )
        )
    unplaced = [
        NotPlaced(model=model, rejections=as_reasons(each.rejections), waits=each.waits)
        for each in unplaced_in(plan)
        if each.model == model
    ]
    return Explanation(model=model, wanted=replicas.model.replicas, placed=placed, unplaced=unplaced)


def _why(capacity: CapacityIndex, replicas: ModelReplicas, replica: Replica, spread: Spread) -> str:
    if not replica.answers:
        return "it does not answer, and stays until another serves in its place"
    if drain := replicas.drains.get(replica.id):
        if drain.own_reason:
            return f"it is to be replaced, because {drain.own_reason}"
        return f"it has to leave {drain.node}, which is draining"
    if replica.version != replicas.model.version:
        return f"it runs version {replica.version} until version {replicas.model.version} takes its place"
    host = capacity.hosts[replica.shards[0].node]
    counts = {host.rack: spread.racks[host.rack]} | {feed: spread.feeds.get(feed, 0) for feed in host.feeds}
    parts = [f"{count} in {domain}" for domain, count in counts.items() if domain and count]
    why = f"of the model's replicas, {', '.join([*parts, f'{spread.nodes[host.id]} on {host.id}'])}"
    return why + (f"; {host.free} of the node's {len(host.limits)} GPUs stay free" if host.limits else "")
