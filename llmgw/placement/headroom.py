"""How many more replicas fit, and which single failure a model would not survive."""

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.model_replicas import ModelReplicas
from llmgw.placement.planner import decide
from llmgw.placement.power import in_order
from llmgw.placement.rejections import Survey, as_reasons
from llmgw.placement.search import places
from llmgw.placement.spread import Spread
from llmgw.proto.fleet import Fleet, Replica
from llmgw.proto.insight import Headroom
from llmgw.proto.models import MAX_REPLICAS


def headroom(fleet: Fleet, now: float) -> list[Headroom]:
    """Once the next plan is carried out. Each model is judged alone, so the figures do not add up."""
    plan = decide(fleet, now)
    return [_of(plan.later, replicas, fleet) for replicas in plan.by_model.values()]


def _of(capacity: CapacityIndex, replicas: ModelReplicas, fleet: Fleet) -> Headroom:
    model, running = replicas.model, replicas.serving + replicas.loading
    spread = Spread(capacity, running)
    added: list[Replica] = []
    endless = False
    for profile, shards in places(capacity, model.profiles, spread, {}):
        limited = any(
            (profile.gpu_count and profile.gpu_memory != 0)
            or (profile.memory and host.node.memory is not None)
            or (profile.power and host.caps)
            for host in capacity.hosts_of(shards)
        )
        if endless := not limited or len(added) == MAX_REPLICAS:
            break
        added.append(capacity.reserve(profile, shards))
        spread.add(shards)
    limits = () if endless else Survey(capacity, fleet).of(model.profiles)
    for replica in added:
        capacity.release(replica)
    fatal = set.intersection(*(_depends_on(capacity, replica) for replica in running)) if running else set()
    return Headroom(
        model=model.name,
        replicas=len(running),
        more=None if endless else len(added),
        limited_by=as_reasons(limits),
        would_not_survive=sorted(fatal, key=in_order),
    )


def _depends_on(capacity: CapacityIndex, replica: Replica) -> set[str]:
    """A node on two feeds outlives either."""
    hosts = capacity.hosts_of(replica.shards)
    return ({host.rack for host in hosts} | {host.feeds[0] for host in hosts if len(host.feeds) == 1}) - {""}
