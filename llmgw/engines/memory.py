"""What the engines' memory estimates have in common.

An estimate has four terms for each GPU: the weights, the KV cache, working space for one batch, and the runtime.
The KV cache is counted in 16 bits unless `args` say otherwise. A context that is fitted to the memory leaves 2% free.
"""

import math
from typing import NamedTuple

from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile
from llmgw.proto.weights import Shape, Task, Weights

MIB, GIB = 2**20, 2**30

_WELL_KNOWN = {
    *("llama", "llama4", "mixtral", "gpt_oss", "nemotron_h", "minimax_m2", "mimo_v2_flash"),
    *("qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3moe", "qwen3_vl", "qwen3_vl_moe"),
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "glm4_moe", "glm_moe_dsa"),
    *("deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25", "kimi_k3"),
}
"""Architectures whose layers of full attention all keep keys and values of their own, for every token."""


class Workload(NamedTuple):
    """All that an estimate needs to know of the weights. Unlike `Weights` it can key a cache."""

    shape: Shape
    task: Task
    gguf_size: int | None
    checkpoint_size: int | None
    projector_size: int = 0
    adapters: int = 0
    adapter_rank: int = 0
    """The largest."""
    adapter_size: int = 0
    """Of all their files."""
    pool: int = 0
    """Tokens that a KV cache which all requests share must hold. It always holds one whole request."""

    @property
    def context_limit(self) -> int:
        """The most tokens that the checkpoint's own settings allow."""
        return self.shape.accepted_context or self.shape.max_context

    @classmethod
    def of(cls, weights: Weights) -> "Workload | None":
        if weights.shape is None:
            return None
        adapters = weights.adapters.values()
        return cls(
            weights.shape,
            weights.task,
            weights.served_size,
            weights.checkpoint_size,
            projector_size=weights.projector.size if weights.projector else 0,
            adapters=len(adapters),
            adapter_rank=max((adapter.rank for adapter in adapters), default=0),
            adapter_size=sum(file.size for adapter in adapters for file in adapter.files),
        )


def is_split(profile: Profile) -> bool:
    """Whether a replica has more than one GPU."""
    return profile.gpu_count * profile.nodes > 1


def is_large(gpu_size: int | None) -> bool:
    """From 70 GiB on, the engines take more requests in a step. An unknown GPU counts as a large one."""
    return gpu_size is None or gpu_size >= 70 * GIB


def need_from(weights: float, kv_cache: float, overhead: float) -> Need:
    parts = [math.ceil(part) for part in (weights, kv_cache, overhead)]
    return Need(weights=parts[0], kv_cache=parts[1], overhead=parts[2], total=sum(parts))


def full_layers(shape: Shape) -> int:
    return shape.layers - shape.layers_without_kv - shape.window_layers


def token_bytes(shape: Shape, tensor_parallel: int = 1, *, sliding: bool = False) -> int:
    """What one layer keeps of one token in 16 bits, on one GPU."""
    if not shape.causal:
        return 0
    heads, size = shape.kv_heads, shape.head_size
    if sliding:
        heads, size = shape.window_kv_heads or heads, shape.window_head_size or size
    # A latent is whole on every GPU, and so is a head when there are fewer heads than GPUs.
    values = shape.latent_size or math.ceil(heads / tensor_parallel) * (size + (shape.value_size or size))
    return 2 * (values + shape.index_size)


def kv_bytes(shape: Shape, tokens: int, tensor_parallel: int = 1, batch: int = 0) -> int:
    """One request's keys and values in 16 bits, on one GPU. A sliding layer keeps its window and the batch."""
    full = full_layers(shape) * tokens * token_bytes(shape, tensor_parallel)
    in_window = min(tokens, shape.window + batch)
    return full + shape.window_layers * in_window * token_bytes(shape, tensor_parallel, sliding=True)


def least_kv_bytes(shape: Shape, tokens: int, tensor_parallel: int = 1) -> int:
    """As `kv_bytes`, but only what is sure. An unknown architecture may keep less than its settings suggest."""
    if shape.architecture not in _WELL_KNOWN:
        return 0
    return full_layers(shape) * tokens * token_bytes(shape, tensor_parallel)


def expert_share(shape: Shape) -> float:
    """The part of the weights' bytes that is in routed experts. The rest is often kept in more bits."""
    others = shape.parameters - shape.expert_parameters
    return shape.expert_parameters / (shape.expert_parameters + 2 * others) if shape.parameters else 0.0
