"""Chooses how a model with no profile runs on the GPUs that a fleet has."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from llmgw.engines.memory import GIB, Workload
from llmgw.engines.node_kinds import MAX_NODES, NodeKind
from llmgw.engines.registry import ENGINES
from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile
from llmgw.proto.names import EngineName
from llmgw.proto.weights import Shape

CPU_LIMIT = 4 * GIB
"""With GPUs in the fleet, larger weights wait for one. On a CPU they would look healthy and crawl."""
SHARE_REQUESTS = 16
"""A share's KV cache cannot grow into the rest of the GPU, so it gets more than the least."""

_USABLE = 0.9
"""Of a GPU. vLLM takes no less when it has the GPU whole."""
_STEP = GIB // 4


def need_of(work: Workload, profile: Profile, gpu_size: int | None = None) -> Need | None:
    """None when the engine cannot have these weights. An unknown GPU counts as a large one."""
    return ENGINES[profile.engine].memory.need(work, profile, gpu_size)


@lru_cache(maxsize=4096)
def derive(
    work: Workload, engines: tuple[EngineName, ...], kinds: tuple[NodeKind, ...]
) -> tuple[Profile, ...]:
    """Best first. Empty when nothing in the fleet suits the model."""
    profiles: list[Profile] = []
    for engine in engines:
        fits = [
            (profile, kind)
            for kind in kinds
            if engine in kind.engines and kind.memory and (profile := _smallest(work, engine, kind, kinds))
        ]
        # The smaller GPUs first, which leaves the larger ones to the models that need them.
        fits.sort(key=lambda fit: (fit[0].nodes, fit[0].gpu_count, fit[1].memory))
        for profile, _ in fits:
            if profile not in profiles:
                profiles.append(profile)
    if "llamacpp" in engines and (not kinds or (work.gguf_size or 0) <= CPU_LIMIT):
        profiles.append(Profile())
    return tuple(profiles)


def _smallest(
    work: Workload, engine: EngineName, kind: NodeKind, kinds: tuple[NodeKind, ...]
) -> Profile | None:
    usable = int(kind.memory * _USABLE)
    for nodes, gpus in _splits(work.shape, engine, kind.per_node):
        profile = Profile(engine=engine, nodes=nodes, gpus=gpus, gpu_class=kind.gpu_class or None)
        need = need_of(work, profile, kind.memory)
        if need is None or need.total > usable:
            continue
        roomy = need_of(replace(work, requests=SHARE_REQUESTS), profile, kind.memory) or need
        share = math.ceil(roomy.total / _STEP) * _STEP
        if kind.unified or (nodes == gpus == 1 and share <= kind.memory // 2):
            # Whole, a GPU with unified memory would take the host's with it.
            return profile.model_copy(update={"gpu_memory": min(share, usable)})
        alike = [other for other in kinds if not kind.gpu_class or other.gpu_class == kind.gpu_class]
        if any(other.memory * _USABLE < need.total for other in alike):
            # A class names no size. Asking for nearly all of this GPU keeps the model off its smaller kin.
            return profile.model_copy(update={"gpu_memory": usable >> 20 << 20})
        return profile
    return None


def _splits(shape: Shape, engine: str, count: int) -> Iterator[tuple[int, int]]:
    """Nodes and GPUs on each, the fewest first."""
    if engine != "vllm":
        yield from ((1, gpus) for gpus in range(1, min(count, 64) + 1))  # It splits by layers.
        return
    sizes = [gpus for gpus in range(1, min(count, 64) + 1) if gpus == 1 or _divides(shape, gpus)]
    yield from ((1, gpus) for gpus in sizes)
    yield from ((nodes, sizes[-1]) for nodes in range(2, min(MAX_NODES, shape.layers) + 1))


def _divides(shape: Shape, gpus: int) -> bool:
    """vLLM cuts each of these evenly, after padding the vocabulary, and copies KV heads that are too few."""
    cut = (shape.heads, shape.feed_forward, shape.expert_width, math.ceil(shape.vocabulary / 64) * 64)
    heads_fit = shape.latent_size or shape.kv_heads % gpus == 0 or gpus % shape.kv_heads == 0
    return bool(heads_fit) and all(size % gpus == 0 for size in cut)
