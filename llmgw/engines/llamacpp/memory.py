"""How much memory a model takes in llama.cpp.

The program's own size and the allocator's slack are set from the runs of `benchmarks/run.py memory`.
"""

import math

from llmgw.engines import arguments
from llmgw.engines.llamacpp.command import CHECKPOINTS, PROMPT_CACHE_MIB, slots
from llmgw.engines.memory import GIB, MIB, Workload, expert_share, kv_bytes, least_kv_bytes, need_from
from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile
from llmgw.proto.weights import Shape

_BATCH = 512
_LONGEST_INPUT = 8192
"""An input is embedded in one batch, whose memory grows with its square: to tens of GiB at 32,768 tokens."""
_CACHE_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
_SLIDING = ("gemma", "gpt-oss", "gpt_oss", "cohere2", "mimo", "step3")
"""The families whose sliding layers it gives a shorter cache."""

_GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_CPU_EXPERTS = ("-cmoe", "--cpu-moe")
_CPU_EXPERT_LAYERS = ("-ncmoe", "--n-cpu-moe")
_CPU_CACHE = ("-nkvo", "--no-kv-offload")
_OFF_THE_GPU = {*_GPU_LAYERS, *_CPU_EXPERTS, *_CPU_EXPERT_LAYERS, *_CPU_CACHE, "-ot", "--override-tensor"}


def need(work: Workload, profile: Profile, gpu_size: int | None) -> Need | None:
    if work.gguf_size is None:
        return None
    if profile.gpu_count:
        return _on_gpus(work, work.gguf_size, profile)
    return _on_cpu(work, work.gguf_size, profile)


def least(work: Workload, profile: Profile) -> int:
    shape = work.shape
    if work.gguf_size is None or arguments.has(profile, *_OFF_THE_GPU):
        return 0
    # Tables of embeddings stay with the CPU, and in the smallest Gemmas they are half of the file.
    weights = work.gguf_size * 0.9 - 2 * shape.vocabulary * shape.hidden_size
    if shape.architecture.startswith("gemma"):
        weights -= 6 * GIB
    cache = slots(profile) * least_kv_bytes(shape, profile.context or 0) * _cache_scale(profile)
    return int((max(weights, 0) + cache) / profile.gpu_count)


def usable(profile: Profile) -> float:
    return 0.9


def can_share(profile: Profile) -> bool:
    return True


def can_split(shape: Shape, profile: Profile) -> bool:
    """It gives whole layers to the GPUs of one node."""
    return profile.nodes == 1


def longest_context(work: Workload) -> int:
    if work.task == "generate":
        return work.context_limit
    # It does not read the limit that sentence-transformers puts on an input.
    return min(work.shape.max_context, _LONGEST_INPUT)


def _number(profile: Profile, usual: int, *names: str) -> int:
    value = arguments.value_in(profile, *names) or ""
    return int(value) if value.isdecimal() and len(value) < 10 else usual


def _cells(profile: Profile) -> int:
    return math.ceil((profile.context or 1) / 256) * 256


def _batch(work: Workload, profile: Profile) -> int:
    usual = _BATCH if work.task == "generate" else profile.context or 1
    return _number(profile, usual, "-ub", "--ubatch-size")


def _cache_scale(profile: Profile) -> float:
    """The size of the KV cache against one in 16 bits."""
    keys = _CACHE_BITS.get(arguments.value_in(profile, "-ctk", "--cache-type-k") or "", 16)
    values = _CACHE_BITS.get(arguments.value_in(profile, "-ctv", "--cache-type-v") or "", 16)
    return (keys + values) / 32


def _slot(work: Workload, profile: Profile, tokens: int) -> float:
    """What one slot keeps of so many tokens."""
    shape, beyond_window = work.shape, tokens
    if shape.architecture.startswith(_SLIDING) and not arguments.has(profile, "--swa-full"):
        beyond_window = _batch(work, profile) + 256  # It rounds the window's cells up.
    return kv_bytes(shape, tokens, batch=beyond_window) * _cache_scale(profile) + shape.state_size


def _widest(shape: Shape) -> int:
    """Values for each token in the feed-forward step, which holds three such rows at once."""
    dense = shape.feed_forward or 4 * shape.hidden_size
    return max(dense, shape.experts_used * ((shape.expert_width or dense) + shape.hidden_size))


def _compute(work: Workload, profile: Profile) -> int:
    """One batch's activations in 32 bits, its attention mask in 32 and in 16, and a projector's own."""
    shape, batch = work.shape, _batch(work, profile)
    attention = 4 * shape.heads * max(shape.head_size, shape.latent_size)
    activations = 4 * (3 * _widest(shape) + attention + 4 * shape.hidden_size)
    mask = 6 * _cells(profile) * (2 if shape.window else 1)
    return batch * (activations + mask) + min(2 * work.projector_size, GIB)


def _on_cpu(work: Workload, size: int, profile: Profile) -> Need:
    shape, count = work.shape, slots(profile)
    weights, slot = size + work.projector_size + work.adapter_size, _slot(work, profile, _cells(profile))
    # The program and its tokenizer, and the one matrix that BLAS has unpacked to 32 bits.
    overhead: float = 48 * MIB + 300 * shape.vocabulary + 4 * shape.hidden_size * shape.feed_forward
    overhead += _compute(work, profile)
    logits = 4 * shape.vocabulary
    if work.task != "generate":
        # Every token is an output and gets a row of logits, which a decoder also computes.
        rows = _batch(work, profile)
        overhead += logits * (2 * rows + shape.hidden_size if shape.causal else rows)
        return need_from(weights, count * slot, overhead)
    # State that cannot be wound back, a window's or a recurrent layer's, is copied at checkpoints.
    checkpoint = _slot(work, profile, min(shape.window, profile.context or 1))
    checkpoints = checkpoint * _number(profile, CHECKPOINTS, "-ctxcp", "--ctx-checkpoints")
    overhead += count * (checkpoints + 6 * logits)
    if limit := _number(profile, PROMPT_CACHE_MIB, "-cram", "--cache-ram") * MIB:
        # A prompt is added before others are dropped, and the newest stays whatever its size. The
        # allocator keeps some of what is freed.
        prompt = slot + checkpoints
        overhead += max(limit, prompt) + prompt + limit // 8
    return need_from(weights, count * slot, overhead)


def _on_gpus(work: Workload, size: int, profile: Profile) -> Need:
    shape, layers = work.shape, max(work.shape.layers, 1)
    on_gpus = min(_number(profile, layers, *_GPU_LAYERS), layers)
    # Each GPU gets whole layers, and the last gets the output matrix too, which can weigh as much as two.
    part = min(1.0, (math.ceil(on_gpus / profile.gpu_count) + 2) / layers)
    without_experts = (
        layers if arguments.has(profile, *_CPU_EXPERTS) else _number(profile, 0, *_CPU_EXPERT_LAYERS)
    )
    # Those are the first layers, so the last GPU is the last to be relieved.
    relieved = max(0.0, min(without_experts, layers) / layers - (1 - part))
    weights = size * (part - relieved * expert_share(shape)) + work.adapter_size * part + work.projector_size
    cache = (
        0 if arguments.has(profile, *_CPU_CACHE) else slots(profile) * _slot(work, profile, _cells(profile))
    )
    logits = 4 * shape.vocabulary * _batch(work, profile)
    return need_from(weights, cache * part, GIB + _compute(work, profile) + logits)
