"""What vLLM and SGLang count alike: a checkpoint's part on each GPU, and the ways in which it can be cut."""

import math
import re

from llmgw.engines import arguments
from llmgw.engines.arguments import Layout
from llmgw.engines.memory import GIB, Workload, expert_share, least_kv_bytes
from llmgw.proto.models import Profile
from llmgw.proto.weights import Shape

_LESS_MEMORY = re.compile(
    r"offload|quantiz|override|extra-config|context-parallel|dcp|cp-size|sparse|^--kt-|^-q"
)
"""In a flag's name. With such a flag, no need is sure."""


def longest_context(work: Workload) -> int:
    return work.context_limit


def stage_share(shape: Shape, layout: Layout) -> float:
    """The part of the model in a pipeline's fullest stage, which also has the input or the output matrix."""
    if layout.pipeline == 1:
        return 1.0
    return min(1.0, (math.ceil(shape.layers / layout.pipeline) + 1) / shape.layers)


def weight_bytes(work: Workload, size: int, profile: Profile, layout: Layout) -> float:
    """On the fullest GPU."""
    shape = work.shape
    loaded = _as_loaded(shape, size, profile)
    experts = loaded * expert_share(shape) if layout.shares_experts else 0.0
    each = (loaded - experts + experts / layout.data) / layout.tensor
    each += shape.replicated_size * (1 - 1 / layout.tensor)
    each = each * stage_share(shape, layout) * _padding(shape)
    offloaded = (arguments.decimal_in(profile, "--cpu-offload-gb") or 0) * GIB
    return max(each - offloaded, 0) + shape.rotary_size + _adapter_bytes(work)


def _padding(shape: Shape) -> float:
    """Kernels pad the matrices that they repack."""
    if shape.quantization == "mxfp4":
        return 1.07
    return 1.02 if shape.quantization or shape.experts_used else 1.005


def _in_32_bits(profile: Profile) -> bool:
    return arguments.value_in(profile, "--dtype") in ("float32", "float")


def _as_loaded(shape: Shape, size: int, profile: Profile) -> float:
    if shape.quantization:
        return size
    method = arguments.value_in(profile, "--quantization", "-q") or ""
    embeddings = min(size, 4 * shape.vocabulary * shape.hidden_size)
    if method.startswith(("fp8", "mxfp8", "int8")):
        return embeddings + (size - embeddings) * 0.53
    if method in ("bitsandbytes", "mxfp4"):
        return embeddings + (size - embeddings) * 0.3
    return 2 * size if _in_32_bits(profile) else size


def _adapter_bytes(work: Workload) -> int:
    """Room for each adapter on the GPU is made at the largest rank and for every matrix, whatever it changes."""
    if not work.adapters:
        return 0
    shape, rank = work.shape, 1 << (max(work.adapter_rank, 8) - 1).bit_length()
    attention = 7 * shape.hidden_size + 2 * shape.head_size * (shape.heads + shape.kv_heads)
    sides = shape.layers * (attention + 3 * shape.feed_forward) + 2 * shape.vocabulary
    sides += shape.expert_parameters // min(shape.hidden_size, shape.expert_width or shape.hidden_size) * 2
    return 2 * rank * sides * (min(work.adapters, arguments.ADAPTERS_AT_ONCE) + 1)


def cache_scale(shape: Shape, profile: Profile) -> float:
    """The size of the KV cache against one in 16 bits. A type of under 8 bits counts as 8."""
    kind = arguments.value_in(profile, "--kv-cache-dtype") or "auto"
    if kind in ("auto", "float16", "bfloat16", "bf16"):
        return 2.0 if _in_32_bits(profile) else 1.0
    # A sparse model's index and its latent's rotary part do not shrink, and some types keep scales.
    if shape.index_size:
        return 0.7
    return 0.5 if kind in ("fp8", "fp8_e4m3", "fp8_e5m2") else 0.55


def least(work: Workload, profile: Profile, layout: Layout) -> int:
    """The tensors that are sure to be loaded, evenly divided, and the cache that one request is sure to take."""
    shape, size = work.shape, work.checkpoint_size
    flags = (argument.replace("_", "-") for argument in profile.args if argument.startswith("-"))
    if size is None or any(map(_LESS_MEMORY.search, flags)):
        return 0
    # A checkpoint may hold draft layers, a second copy of tied embeddings, and parts for other media.
    loaded = (
        size * shape.layers / (shape.layers + shape.draft_layers) - 2 * shape.vocabulary * shape.hidden_size
    )
    if shape.encoder:
        loaded -= min(0.3 * size, 12 * GIB)
    copies = 1 if layout.shares_experts and shape.experts_used else layout.data
    weights = max(loaded, 0) * copies / (layout.tensor * layout.pipeline * layout.data)
    cache = least_kv_bytes(shape, profile.context or 0, layout.tensor) / layout.pipeline
    if arguments.has(profile, "--kv-cache-dtype"):
        cache /= 6
    elif shape.quantization or size < 1.8 * shape.parameters:
        cache /= 2  # A quantised checkpoint can ask for a cache in 8 bits.
    return int(weights + cache) if work.task == "generate" else int(weights)


def can_split(shape: Shape, layout: Layout, expert_parts: int, expert_block: int) -> bool:
    """Each expert's width is cut into `expert_parts`, between blocks of `expert_block` values."""
    tensor = layout.tensor
    if layout.pipeline > shape.layers:
        return False
    # The vocabulary is padded first, and KV heads that are too few are copied.
    vocabulary = math.ceil(shape.vocabulary / 64) * 64
    if any(size % tensor for size in (shape.heads, shape.feed_forward, shape.tensor_divisor, vocabulary)):
        return False
    for heads in (shape.kv_heads, shape.window_kv_heads):
        if not shape.latent_size and heads % tensor and tensor % heads:
            return False
    width = shape.expert_width or shape.feed_forward
    return not shape.experts_used or expert_parts == 1 or width % (expert_parts * max(expert_block, 1)) == 0
