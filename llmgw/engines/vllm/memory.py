"""How much memory a model takes in vLLM."""

import math
import re

from llmgw.engines import arguments, torch_memory
from llmgw.engines.arguments import Layout
from llmgw.engines.memory import GIB, Workload, full_layers, is_large, is_split, need_from, token_bytes
from llmgw.engines.torch_memory import cache_scale, longest_context, stage_share, weight_bytes
from llmgw.engines.vllm import command, free_memory
from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile
from llmgw.proto.weights import Shape

__all__ = ["can_share", "can_split", "least", "longest_context", "need", "usable"]

_CACHE_BYTES = "--kv-cache-memory-bytes"


def need(work: Workload, profile: Profile, gpu_size: int | None) -> Need | None:
    if work.checkpoint_size is None:
        return None
    layout = command.layout(profile)
    slots = math.ceil(command.slots(profile) / layout.data)
    batch = _batch(work, profile, gpu_size)
    # While one batch is computed the next is scheduled, and each stage of a pipeline has one of its own.
    cache = _cache(work, profile, layout, in_flight=batch * (layout.pipeline + 1))
    # A request has up to three recurrent states while its prompt is read, and one for as long as it generates.
    states = slots + 3 if work.task == "generate" else 3
    cache += states * work.shape.state_size / layout.tensor
    cache *= stage_share(work.shape, layout)
    if given := _size_in(profile, _CACHE_BYTES):
        if given < cache:
            return None
        cache = given
    overhead = _working_space(work, profile, layout, batch, slots) + _runtime(work, profile, gpu_size)
    return need_from(weight_bytes(work, work.checkpoint_size, profile, layout), cache, overhead)


def least(work: Workload, profile: Profile) -> int:
    if arguments.has(profile, _CACHE_BYTES):  # It then keeps to no budget.
        return 0
    return torch_memory.least(work, profile, command.layout(profile))


def usable(profile: Profile) -> float:
    return free_memory.utilization(profile)


def can_share(profile: Profile) -> bool:
    return not arguments.has(profile, "--gpu-memory-utilization", _CACHE_BYTES)


def can_split(shape: Shape, profile: Profile) -> bool:
    layout = command.layout(profile)
    by_expert = arguments.has(profile, "--enable-expert-parallel", "-ep")
    # It can repeat an expert's scales so that they cover blocks of as few as 32 values.
    parts, block = 1 if by_expert else layout.tensor * layout.data, min(shape.block_size, 32)
    return torch_memory.can_split(shape, layout, parts, block)


def _size_in(profile: Profile, name: str) -> int | None:
    """vLLM reads 1k as 1,000 and 1K as 1,024."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([kmgKMG]?)", arguments.value_in(profile, name) or "")
    if not match:
        return None
    power = ("", "k", "m", "g").index(match[2].lower())
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


def _batch(work: Workload, profile: Profile, gpu_size: int | None) -> int:
    """The tokens of one step. An input that is embedded may have to fit in one."""
    usual = 8192 if is_large(gpu_size) else 2048
    if gpu_size and gpu_size >= 160 * GIB:
        usual = 16384
    batch = _size_in(profile, "--max-num-batched-tokens") or usual
    return batch if work.task == "generate" else max(batch, profile.context or 0)


def _cache(work: Workload, profile: Profile, layout: Layout, in_flight: int) -> float:
    """The keys and values of the pool. A sliding layer keeps its window, and the tokens that are in flight."""
    shape, context = work.shape, profile.context or 1
    tokens = max(work.pool, context)
    in_windows = min(tokens, tokens / context * shape.window + in_flight)
    if arguments.has(profile, "--disable-hybrid-kv-cache-manager"):
        in_windows = tokens
    full, sliding = _in_equal_groups(full_layers(shape), shape.window_layers)
    if arguments.has(profile, "--speculative-config", "-sc"):
        full += shape.draft_layers or 1
    cache: float = full * tokens * token_bytes(shape, layout.tensor)
    cache /= arguments.decimal_in(profile, "--decode-context-parallel-size", "-dcp") or 1
    cache += sliding * in_windows * token_bytes(shape, layout.tensor, sliding=True)
    # The compressors' pages are of several sizes, and are padded to share one pool.
    compressors = 1.3 * shape.compressor_size * min(tokens, in_flight)
    return cache * cache_scale(shape, profile) + compressors


def _in_equal_groups(full: int, sliding: int) -> tuple[int, int]:
    """vLLM puts the layers of each kind in groups of one size, and pads the last group."""
    fewer, more = sorted((full, sliding))
    if not fewer:
        return full, sliding
    size = more if more < 1.5 * fewer else fewer
    return math.ceil(full / size) * size, math.ceil(sliding / size) * size


def _working_space(work: Workload, profile: Profile, layout: Layout, batch: int, slots: int) -> int:
    shape = work.shape
    # Values for each token. An expert's input and output are whole on every GPU.
    dense = 3 * shape.feed_forward // layout.tensor
    expert = 3 * (shape.expert_width or shape.feed_forward) // layout.tensor + 2 * shape.hidden_size
    space = 2 * batch * (max(dense, shape.experts_used * expert) + 6 * shape.hidden_size)
    if shape.experts_used:
        # The experts get the batches of the other data-parallel ranks too.
        space += 8 * batch * (layout.data - 1) * shape.hidden_size
    if work.task == "generate":
        # Sampling sorts every request's logits, in about ten arrays of 32 bits.
        space = max(space, 40 * shape.vocabulary * slots)
    if shape.encoder and not arguments.has(profile, "--language-model-only"):
        space += 2 * GIB
    return space


def _runtime(work: Workload, profile: Profile, gpu_size: int | None) -> int:
    """CUDA itself, its libraries and graphs, and NCCL's buffers."""
    size = free_memory.cuda_context(gpu_size)
    if is_split(profile):
        size += 2 * GIB
    if not arguments.has(profile, "--enforce-eager"):
        size += GIB
        if work.shape.expert_parameters:
            size += 3 * GIB // 2 if is_split(profile) else GIB // 2
    return size
