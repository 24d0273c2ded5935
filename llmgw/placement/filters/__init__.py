"""Whether a shard fits a node. The first rule that a node breaks is the one that is reported."""

from llmgw.placement.capacity import CapacityIndex
from llmgw.placement.filters import claims, engine, fabric, gpus, holds, keep_within, memory, power, selector
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Gpus, Host
from llmgw.proto.models import Profile

_FIXED = (holds.check, claims.check, selector.check, engine.check, fabric.check, keep_within.check)


def fixed_objection(host: Host, profile: Profile) -> Objection | None:
    """An objection that stopping replicas would not lift."""
    for check in _FIXED:
        if objection := check(host, profile):
            return objection
    return None


def fit(
    capacity: CapacityIndex, host: Host, profile: Profile, gpu_class: str | None = None
) -> Gpus | Objection:
    """The GPUs that the shard would get."""
    if objection := fixed_objection(host, profile):
        return objection
    for name in gpus.classes(host, profile):
        if gpu_class in (None, name) and (chosen := gpus.choose(host, profile, name)) is not None:
            objection = memory.check(host, profile, chosen) or power.check(capacity, host, profile, chosen)
            if objection is None:
                return chosen
    return objection or gpus.objection(host, profile)
