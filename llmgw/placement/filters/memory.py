"""A shard needs its host memory, and with it its share of GPUs that have none of their own."""

from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Gpus, Host
from llmgw.proto.models import Profile
from llmgw.util.readable import format_size


def check(host: Host, profile: Profile, gpus: Gpus) -> Objection | None:
    need = host.memory_for(profile, gpus)
    if need and host.node.memory is not None and host.memory_used + need > host.node.memory:
        return Objection("memory", f"less than {format_size(need)} of host memory free")
    return None
