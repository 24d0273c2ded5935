"""How much memory a model takes in vLLM. docs/memory.md gives the reason for each term."""

import math

from llmgw.engines.launch import cuda_memory, is_large
from llmgw.engines.memory import GIB, Workload, kv_bytes, widest
from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile

_POOL_TOKENS = 65_536
"""The cache is one pool and few requests are of full length, so a long context counts fewer times."""
_VLLM_BATCH = 8192


def need(work: Workload, profile: Profile, gpu_size: int | None) -> Need | None:
    if work.checkpoint_size is None:
        return None
    parts = _vllm(work, work.checkpoint_size, profile, is_large(gpu_size), work.requests)
    return Need(weights=parts[0], kv_cache=parts[1], overhead=parts[2], total=sum(parts))


def _vllm(work: Workload, size: int, profile: Profile, large: bool, requests: int) -> tuple[int, int, int]:
    """Tensor parallel within a node and a pipeline across nodes, as they are launched. SGLang counts alike."""
    shape, tensor, stages = work.shape, max(profile.gpu_count, 1), profile.nodes
    part = 1.0 if stages == 1 else min(1.0, (math.ceil(shape.layers / stages) + 1) / shape.layers)
    # Norms, routers and scales are whole on every GPU, and kernels pad what they repack.
    weights = size * part / tensor * 1.02
    batch = _VLLM_BATCH if work.task == "generate" else max(_VLLM_BATCH, work.context)
    count = max(1.0, min(requests, _POOL_TOKENS / work.context))
    kv = count * part * kv_bytes(shape, work.context, tensor, batch)
    overhead = 2 * batch * (3 * widest(shape) // tensor + 8 * shape.hidden_size)
    if work.task == "generate":
        # Sampling sorts every request's logits, in about ten arrays of 32 bits.
        sequences = 1024 if large else 256
        overhead = max(overhead, 40 * shape.vocabulary * sequences)
        # It will not capture graphs for more requests than it has recurrent states for.
        kv += sequences * part * shape.state_size / tensor
    overhead += cuda_memory(large, shape.causal) + (2 * GIB if tensor * stages > 1 else 0)
    return math.ceil(weights), math.ceil(kv), overhead
