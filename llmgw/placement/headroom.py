"""How many more replicas fit, and which single failure a model would not survive."""

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filling import Filling
from llmgw.placement.model_replicas import ModelReplicas
from llmgw.placement.planner import decide
from llmgw.placement.power import in_order
from llmgw.placement.rejections import as_reasons
from llmgw.proto.fleet import Fleet, Replica
from llmgw.proto.insight import Headroom


def headroom(fleet: Fleet, now: float) -> list[Headroom]:
    """Once the next plan is carried out. Each model is judged alone, so the figures do not add up."""
    plan = decide(fleet, now)
    filling = Filling(plan.later, fleet)
    return [_of(plan.later, replicas, filling) for replicas in plan.by_model.values()]


def _of(capacity: CapacityIndex, replicas: ModelReplicas, filling: Filling) -> Headroom:
    model, running = replicas.model, replicas.serving + replicas.loading
    more, limits = filling.of(model.profiles, running)
    fatal = set.intersection(*(_depends_on(capacity, replica) for replica in running)) if running else set()
    return Headroom(
        model=model.name,
        replicas=len(running),
        more=more,
        limited_by=as_reasons(limits),
        would_not_survive=sorted(fatal, key=in_order),
    )


def _depends_on(capacity: CapacityIndex, replica: Replica) -> set[str]:
    """A node on two feeds outlives either."""
    hosts = capacity.hosts_of(replica.shards)
    return ({host.rack for host in hosts} | {host.feeds[0] for host in hosts if len(host.feeds) == 1}) - {""}
