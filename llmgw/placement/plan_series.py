"""Many plans in a row for the same nodes, each at the cost of the models that are changing."""

from collections import defaultdict
from dataclasses import replace

from llmgw.placement import planner
from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.kept_capacity import KeptCapacity
from llmgw.proto.fleet import Fleet, Model, Plan, Replica


def _at_rest(model: Model, replicas: list[Replica], usable: set[str]) -> bool:
    """No plan starts or stops anything for it, unless another model preempts it."""
    if len(replicas) != model.replicas or model.fallback or model.failures or model.made_room:
        return False
    return all(
        replica.phase == "serving"
        and replica.version == model.version
        and replica.answers
        and not (replica.restarting or replica.must_leave)
        and all(shard.node in usable for shard in replica.shards)
        for replica in replicas
    )


class PlanSeries:
    """Sets the models that are at rest aside. Their replicas only take up room, until a plan looks for victims.

    Its plans are those that `planner.plan` makes for the whole fleet.
    """

    def __init__(self, fleet: Fleet) -> None:
        by_model = defaultdict(list)
        for replica in fleet.replicas:
            by_model[replica.model].append(replica)
        usable = {node.id for node in fleet.nodes if all(claim.effect != "drain" for claim in node.claims)}
        self._names = [model.name for model in fleet.models]
        # The planner's further attempts on a small fleet make their own indexes, and so need every replica.
        models = fleet.models if len(fleet.nodes) > planner.SMALL_FLEET else ()
        self._set_aside(fleet, {m.name for m in models if _at_rest(m, by_model[m.name], usable)})

    def _set_aside(self, whole: Fleet, names: set[str]) -> None:
        def part(aside: bool) -> Fleet:
            models = tuple(model for model in whole.models if (model.name in names) == aside)
            replicas = tuple(replica for replica in whole.replicas if (replica.model in names) == aside)
            return replace(whole, models=models, replicas=replicas)

        self.changing = part(aside=False)
        """The fleet without the models at rest. The caller carries each plan out on it."""
        self._aside = part(aside=True)
        self._kept: dict[bool, KeptCapacity] = {}

    @property
    def whole(self) -> Fleet:
        models = {model.name: model for model in self.changing.models + self._aside.models}
        return replace(
            self.changing,
            models=tuple(models[name] for name in self._names),
            replicas=self.changing.replicas + self._aside.replicas,
        )

    def _index(self, later: bool) -> CapacityIndex:
        if later not in self._kept:
            self._kept[later] = KeptCapacity(self._aside)
        return self._kept[later].with_others(self.changing.replicas)

    def plan(self, now: float) -> Plan:
        decided = planner.decide(self.changing, now, self._index)
        result = planner.concluded(decided)
        safe = {model.name for model in self._aside.models if model.priority >= decided.preempts_below}
        if len(safe) == len(self._aside.models):
            return result
        self._set_aside(self.whole, safe)
        return self.plan(now)
