"""A shard needs enough GPUs of one class, whole or with room for its share."""

from math import inf
from typing import NamedTuple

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
        return inf
    left = ENGINES[profile.engine].free_memory.left_for_shares(gpu.memory or 0, gpu.foreign_memory)
    return left - host.shared.get(gpu.index, 0)


class _ShareRank(NamedTuple):
    """Ranks a node's GPUs for a share: those that are shared already, then the thriftiest, then the tightest."""

    unshared: bool
    watts: float
    memory_left: float
    gpu: int


def choose(host: Host, profile: Profile, name: str) -> Gpus | None:
    """Of whole GPUs, those that draw least."""
    count, share, limits = profile.gpu_count, profile.gpu_memory, host.limits
    if not count:
        return ()
    untaken = [gpu for gpu in host.classes[name] if gpu.index not in host.whole]
    if share is None:
        best = sorted([gpu.index for gpu in untaken if _is_free(host, gpu, profile)])
        best.sort(key=lambda index: limits[index] or inf)
    else:
        ranks = [
            _ShareRank(gpu.index not in host.sharers, limits[gpu.index] or inf, share and left, gpu.index)
            for gpu in untaken
            if (left := _left(host, gpu, profile)) >= share
        ]
        best = [rank.gpu for rank in sorted(ranks)]
    return tuple(sorted(best[:count])) if len(best) >= count else None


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
        if len(host.classes) > 1 and not wanted:
            kind += " of one class"
        return Objection("gpus", f"{few} {kind}")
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
