"""How much of a GPU vLLM must find free. The planner and the memory estimate both go by it."""

from llmgw.engines import arguments
from llmgw.engines.memory import GIB, is_large, is_split
from llmgw.proto.models import Profile

DRIVER_MEMORY = GIB // 2
"""About what the driver keeps of a GPU. nvidia-smi counts it in the GPU's size, and CUDA does not."""


def utilization(profile: Profile) -> float:
    """The part of a whole GPU that vLLM takes."""
    return min(arguments.decimal_in(profile, "--gpu-memory-utilization") or 0.92, 1.0)


def cuda_context(gpu_size: int | None) -> int:
    """What CUDA itself takes, before vLLM begins to count."""
    return GIB if is_large(gpu_size) else GIB // 2


def tolerated(profile: Profile, size: int) -> int:
    # vLLM refuses to start unless its part is free once it has its CUDA context and NCCL's buffers.
    taken_first = cuda_context(size)
    if is_split(profile):
        taken_first += GIB // 2
    return max(int((size - DRIVER_MEMORY) * (1 - utilization(profile))) - taken_first, 0)


def left_for_shares(size: int, foreign: int) -> int:
    if size <= DRIVER_MEMORY:
        return size - foreign
    # vLLM's share is a fraction of what CUDA has, and others' memory is a larger fraction of that.
    return size - foreign * size // (size - DRIVER_MEMORY)
