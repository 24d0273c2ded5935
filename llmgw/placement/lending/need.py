"""How many replicas and GPUs a load needs, and the recent peaks of that."""

from collections.abc import Mapping, Sequence
from math import ceil

from llmgw.engines.slots import default_target
from llmgw.proto.fleet import Fleet, Model
from llmgw.proto.models import ModelSpec, ReplicaRange
from llmgw.proto.traffic import Peak

PEAK_LASTS = 3
"""Times the model's `down_after`, which makes 15 minutes by default."""
_STEPS = 15
"""A peak's end is rounded up to one of this many steps, so that a steady load seldom changes it."""


def gpus_of(model: Model) -> int:
    """Of one replica, in the profile that the planner tries first."""
    return model.profiles[0].gpu_count * model.profiles[0].nodes if model.profiles else 0


def target_of(model: Model, spec: ModelSpec, limits: ReplicaRange) -> int:
    """Requests at a time for each replica, in the profile that the planner tries first."""
    return limits.target or default_target(spec, list(model.profiles[:1]))


def replicas_needed(model: Model, spec: ModelSpec, limits: ReplicaRange, load: float) -> int:
    return min(max(ceil(load / target_of(model, spec, limits)), spec.wanted), limits.max)


def gpus_needed(fleet: Fleet, specs: Mapping[str, ModelSpec], load: Mapping[str, float]) -> int:
    """With every replica at its target. A share of a GPU counts as that part of the fleet's largest."""
    largest = max((gpu.memory or 0 for node in fleet.nodes for gpu in node.gpus), default=0)
    total = 0.0
    for model in fleet.models:
        spec, replicas = specs[model.name], model.replicas
        if limits := spec.range:
            replicas = replicas_needed(model, spec, limits, load.get(model.name, 0))
        share = model.profiles[0].gpu_memory if model.profiles else None
        total += replicas * gpus_of(model) * (min(share / largest, 1) if share and largest else 1)
    return ceil(total)


def lasts(limits: ReplicaRange) -> float:
    """How long room is kept for a peak."""
    return max(PEAK_LASTS * limits.down_after, 1.0)


def _current(peaks: Sequence[Peak], limits: ReplicaRange, now: float) -> list[Peak]:
    """One that ends too far ahead was noted before the clock went back."""
    return [peak for peak in peaks if now < peak.until <= now + 2 * lasts(limits)]


def highest(peaks: Sequence[Peak], limits: ReplicaRange, now: float) -> int:
    return max((peak.replicas for peak in _current(peaks, limits, now)), default=0)


def with_peak(peaks: Sequence[Peak], replicas: int, limits: ReplicaRange, now: float) -> list[Peak]:
    """Keeps only those that can yet be the highest: each is lower than the one before, and ends later."""
    step = lasts(limits) / _STEPS
    until = ceil((now + lasts(limits)) / step) * step
    current = _current(peaks, limits, now)
    if any(peak.replicas >= replicas and peak.until >= until for peak in current):
        return current
    return [*(peak for peak in current if peak.replicas > replicas), Peak(replicas=replicas, until=until)]
