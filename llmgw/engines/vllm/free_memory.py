"""How much of a GPU vLLM must find free. The planner and the memory estimate both go by it."""

from llmgw.engines import arguments
from llmgw.proto.models import Profile

_GIB = 2**30

DRIVER_MEMORY = _GIB // 2
"""About what the driver keeps of a GPU. nvidia-smi counts it in the GPU's size, and CUDA does not."""


def utilization(profile: Profile) -> float:
    """The part of a whole GPU that vLLM takes."""
    return min(arguments.decimal_in(profile, "--gpu-memory-utilization") or 0.92, 1.0)


def tolerated(profile: Profile, size: int) -> int:
    # vLLM refuses to start unless its part is free once it has its CUDA context and NCCL's buffers.
    taken_first = _GIB if size >= 70 * _GIB else _GIB // 2
    if profile.gpu_count * profile.nodes > 1:
        taken_first += _GIB // 2
    return max(int((size - DRIVER_MEMORY) * (1 - utilization(profile))) - taken_first, 0)


def left_for_shares(size: int, foreign: int) -> int:
    if size <= DRIVER_MEMORY:
        return size - foreign
    # vLLM's share is a fraction of what CUDA has, and others' memory is a larger fraction of that.
    return size - foreign * size // (size - DRIVER_MEMORY)
