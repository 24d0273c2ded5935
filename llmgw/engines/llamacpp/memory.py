"""How much memory a model takes in llama.cpp. docs/memory.md gives the reason for each term."""

import math

from llmgw.engines.llamacpp.command import CHECKPOINTS, PROMPT_CACHE_MIB, slots
from llmgw.engines.memory import GIB, MIB, Workload, kv_bytes, widest
from llmgw.proto.estimate import Need
from llmgw.proto.models import Profile

_BATCH = 512


def need(work: Workload, profile: Profile, gpu_size: int | None) -> Need | None:
    if work.gguf_size is None:
        return None
    parts = (_on_gpus if profile.gpu_count else _on_cpu)(work, work.gguf_size, profile)
    return Need(weights=parts[0], kv_cache=parts[1], overhead=parts[2], total=sum(parts))


def _cells(work: Workload) -> int:
    return math.ceil(work.context / 256) * 256


def _batch(work: Workload, profile: Profile) -> int:
    usual = _BATCH if work.task == "generate" else work.context
    return _flag(profile, usual, "-ub", "--ubatch-size")


def _flag(profile: Profile, usual: int, *names: str) -> int:
    given = [value for flag, value in zip(profile.args, profile.args[1:], strict=False) if flag in names]
    return int(given[-1]) if given and given[-1].isdecimal() and len(given[-1]) < 10 else usual


def _compute(work: Workload, profile: Profile) -> int:
    """One batch's activations in 32 bits, and its attention mask in 32 and in 16."""
    shape, batch = work.shape, _batch(work, profile)
    attention = 4 * shape.heads * max(shape.head_size, shape.latent_size)
    activations = 4 * (3 * widest(shape) + attention + 4 * shape.hidden_size)
    return batch * (activations + 6 * _cells(work) * (2 if shape.window else 1))


def _on_cpu(work: Workload, size: int, profile: Profile) -> tuple[int, int, int]:
    shape, count = work.shape, slots(profile)
    slot = kv_bytes(shape, _cells(work), batch=_cells(work))
    # The program and its tokenizer, and the one matrix that BLAS has unpacked to 32 bits.
    overhead = 48 * MIB + 300 * shape.vocabulary + 4 * shape.hidden_size * shape.feed_forward
    overhead += _compute(work, profile)
    logits = 4 * shape.vocabulary
    if work.task != "generate":
        # Every token is an output and gets a row of logits, which a decoder also computes.
        rows = _batch(work, profile)
        overhead += logits * (2 * rows + shape.hidden_size if shape.causal else rows)
        return size, count * slot, overhead
    # State that cannot be wound back, a window's or a recurrent layer's, is copied at checkpoints.
    checkpoint = kv_bytes(shape, min(shape.window, work.context), batch=work.context)
    checkpoints = checkpoint * _flag(profile, CHECKPOINTS, "-ctxcp", "--ctx-checkpoints")
    overhead += count * (checkpoints + 6 * logits)
    if limit := _flag(profile, PROMPT_CACHE_MIB, "-cram", "--cache-ram") * MIB:
        # A prompt is added before others are dropped, and the newest stays whatever its size. The
        # allocator keeps some of what is freed.
        prompt = slot + checkpoints
        overhead += max(limit, prompt) + prompt + limit // 8
    return size, count * slot, overhead


def _on_gpus(work: Workload, size: int, profile: Profile) -> tuple[int, int, int]:
    shape, gpus = work.shape, profile.gpu_count
    # Each GPU gets whole layers, and the last gets the output matrix too, which can weigh as much as two.
    part = min(1.0, (math.ceil(shape.layers / gpus) + 2) / max(shape.layers, 1))
    kv = slots(profile) * kv_bytes(shape, _cells(work), batch=_cells(work))
    logits = 4 * shape.vocabulary * _batch(work, profile)
    return math.ceil(size * part), math.ceil(kv * part), GIB + _compute(work, profile) + logits
