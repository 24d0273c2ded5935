"""How much memory a model takes in SGLang."""

from llmgw.engines import arguments, torch_memory
from llmgw.engines.memory import GIB, MIB, Workload, is_large, is_split, kv_bytes, need_from
from llmgw.engines.sglang import command
from llmgw.engines.torch_memory import cache_scale, longest_context, stage_share, weight_bytes
from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile
from llmgw.proto.weights import Shape

__all__ = ["can_share", "can_split", "least", "longest_context", "need", "usable"]

_STATES_TO_CACHE = 0.9
"""It divides what the weights leave between recurrent states and the KV cache in this ratio."""


def need(work: Workload, profile: Profile, gpu_size: int | None) -> Need | None:
    if work.checkpoint_size is None:
        return None
    shape, layout = work.shape, command.layout(profile)
    weights = weight_bytes(work, work.checkpoint_size, profile, layout)
    # Its pool for sliding layers is nearly as long as that for the others.
    tokens = max(work.pool, profile.context or 1)
    cache = kv_bytes(shape, tokens, layout.tensor, batch=tokens) * cache_scale(shape, profile)
    cache += shape.compressor_size * min(tokens, 2 * _batch(profile, gpu_size))
    if shape.state_size:
        states = command.slots(profile) / layout.data * shape.state_size / layout.tensor
        cache = max(cache * (1 + _STATES_TO_CACHE), cache + states)
    cache *= stage_share(shape, layout)
    if profile.gpu_memory:
        overhead = max(command.working_memory(gpu_size, work.task), (weights + cache) / 9)
    else:
        overhead = _set_aside(shape, profile, gpu_size)
    return need_from(weights, cache, overhead)


def least(work: Workload, profile: Profile) -> int:
    """It starts with a cache that is shorter than the context, so only the weights are sure."""
    return torch_memory.least(work, profile.model_copy(update={"context": None}), command.layout(profile))


def usable(profile: Profile) -> float:
    """What it sets aside is part of the need, so only the driver's own memory is left out."""
    return min(arguments.decimal_in(profile, command.FRACTION) or 1.0, 0.98)


def can_share(profile: Profile) -> bool:
    return not arguments.has(profile, command.FRACTION)


def can_split(shape: Shape, profile: Profile) -> bool:
    layout = command.layout(profile)
    ranks = layout.tensor * layout.data if layout.shares_experts else layout.tensor
    by_expert = int(arguments.decimal_in(profile, "--ep-size", "--expert-parallel-size") or 1) or 1
    return torch_memory.can_split(shape, layout, max(ranks // by_expert, 1), shape.block_size)


def _batch(profile: Profile, gpu_size: int | None) -> int:
    if given := arguments.decimal_in(profile, "--chunked-prefill-size"):
        return int(given)
    size = gpu_size or 80 * GIB
    for below, batch in ((35 * GIB, 2048), (60 * GIB, 4096), (160 * GIB, 8192)):
        if size < below:
            return batch
    return 16384


def _set_aside(shape: Shape, profile: Profile, gpu_size: int | None) -> float:
    """What it keeps out of its static fraction of a whole GPU, for a batch, its graphs and an encoder."""
    context = 2 * GIB if is_split(profile) else GIB
    if arguments.has(profile, command.FRACTION):
        return context
    graphs = 2 * GIB if is_large(gpu_size) else GIB // 2
    encoder = (gpu_size or 80 * GIB) / 20 if shape.encoder else 0
    return context + 1.5 * MIB * _batch(profile, gpu_size) + graphs + encoder
