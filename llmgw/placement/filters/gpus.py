"""A shard needs enough GPUs of one class, whole or with room for its share."""

from llmgw.engines.registry import ENGINES
from llmgw.placement.filters.objection import Objection
from llmgw.placement.host import Gpus, Host
from llmgw.proto.fleet import Gpu
from llmgw.proto.models import Profile
from llmgw.util.readable import format_size


def classes(host: Host, profile: Profile) -> list[str]:
    """Those of which the node has enough, busy or not. A shard on the CPU has the nameless class."""
    count = profile.gpu_count
    if not count:
        return [""]
    wanted = profile.gpu_class and profile.gpu_class.lower()
    enough = (
        name for name, gpus in host.classes.items() if len(gpus) >= count and (not wanted or name == wanted)
    )
    return sorted(name for name in enough if host.node.runs_on(profile.engine, name))


def _is_free(host: Host, gpu: Gpu, profile: Profile) -> bool:
    """Whether the profile's engine would take it whole."""
    if gpu.index not in host.clear or gpu.index in host.sharers:
        return False
    if not gpu.foreign_memory or not gpu.memory:
        return True
    return gpu.foreign_memory <= ENGINES[profile.engine].free_memory.tolerated(profile, gpu.memory)


def _left(host: Host, gpu: Gpu, profile: Profile) -> float:
    if gpu.unified:
        return float("inf")
    left = ENGINES[profile.engine].free_memory.left_for_shares(gpu.memory or 0, gpu.foreign_memory)
    return left - host.shared.get(gpu.index, 0)


def choose(host: Host, profile: Profile, name: str) -> Gpus | None:
    """Shared GPUs before whole ones, the tightest first, then those that draw least."""
    count, share = profile.gpu_count, profile.gpu_memory
    if not count:
        return ()
    whole, sharers = host.whole, host.sharers
    free = [gpu for gpu in host.classes[name] if gpu.index not in whole]
    if share is None:
        free = [gpu for gpu in free if _is_free(host, gpu, profile)]
    else:
        free = [gpu for gpu in free if _left(host, gpu, profile) >= share]
    if len(free) < count:
        return None
    ranked = sorted(
        (
            gpu.index not in sharers,
            host.limits[gpu.index] or float("inf"),
            share and _left(host, gpu, profile),
            gpu.index,
        )
        for gpu in free
    )
    return tuple(sorted([each[-1] for each in ranked[:count]]))


def objection(host: Host, profile: Profile) -> Objection:
    """For a node where `choose` finds nothing."""
    count, share, wanted = profile.gpu_count, profile.gpu_memory, profile.gpu_class
    if wanted and wanted.lower() not in host.classes:
        return Objection("gpu_class", f"no {wanted} GPU")
    suitable = [wanted.lower()] if wanted else list(host.classes)
    if suitable and not any(host.node.runs_on(profile.engine, name) for name in suitable):
        return Objection("engine", f"its build of {profile.engine} cannot use its GPUs")
    kind = f"{wanted} GPU" if wanted else "GPU"
    few, kind = ("no", kind) if count == 1 else (f"fewer than {count}", f"{kind}s")
    names = classes(host, profile)
    if not names:
        return Objection("gpus", f"{few} {kind}{' of one class' * (len(host.classes) > 1 and not wanted)}")
    taken = host.whole.keys() | (host.sharers if share is None else ())
    untaken = max(([gpu for gpu in host.classes[n] if gpu.index not in taken] for n in names), key=len)
    if len(untaken) < count:
        return Objection("gpus", f"{few} free {kind}")
    if share is None:
        return Objection("gpu_memory", "other processes hold memory on the GPUs that are free")
    if all(gpu.memory is None for gpu in untaken):
        return Objection(
            "gpu_memory", "the GPUs' memory is unknown; without `gpu_memory` they are taken whole"
        )
    return Objection("gpu_memory", f"{few} {kind} with {format_size(share)} free")
