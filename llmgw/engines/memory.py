"""How much memory a model takes. docs/memory.md gives the reason for each term."""

import math
from dataclasses import dataclass

from llmgw.proto.weights import Shape, Task, Weights

MIB, GIB = 2**20, 2**30


@dataclass(frozen=True, slots=True)
class Workload:
    """All that an estimate depends on. Unlike `Weights` it can key a cache."""

    shape: Shape
    task: Task
    context: int
    gguf_size: int | None
    checkpoint_size: int | None
    requests: int = 4
    """Those of full length that a pooled KV cache must hold for a model to fit."""

    @classmethod
    def of(cls, weights: Weights, context: int) -> "Workload | None":
        if weights.shape is None:
            return None
        return cls(weights.shape, weights.task, context, weights.served_size, weights.checkpoint_size)


def kv_bytes(shape: Shape, tokens: int, tensor_parallel: int = 1, batch: int = 0) -> int:
    """One request's cache in 16 bits, on one GPU. A sliding layer keeps its window and the batch in hand."""
    if not shape.causal:
        return 0
    # A latent is whole on every GPU, and so is a head when there are fewer heads than GPUs.
    heads = math.ceil(shape.kv_heads / tensor_parallel)
    values = shape.latent_size or heads * (shape.head_size + (shape.value_size or shape.head_size))
    full = shape.layers - shape.layers_without_kv - shape.window_layers
    kept = full * tokens + shape.window_layers * min(tokens, shape.window + batch)
    return 2 * values * kept + shape.state_size // tensor_parallel


def widest(shape: Shape) -> int:
    """Values for each token in the feed-forward step, which holds three such rows at once."""
    dense = shape.feed_forward or 4 * shape.hidden_size
    return max(dense, shape.experts_used * ((shape.expert_width or dense) + shape.hidden_size))
