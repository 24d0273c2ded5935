"""A model that release 0.1.0 stored without a context needs no more now, at the context that it ran with."""

import pytest

from llmgw.proto.weights import Shape, Weights
from tests.engines.shapes import B200, H100, L4, profiles

MIB = 2**20
WHOLE = 0


def stored(gigabytes, *figures, convertible=False, task="generate", **more):
    """With only the fields that 0.1.0 had."""
    names = ("architecture", "layers", "hidden_size", "heads", "kv_heads", "head_size", "feed_forward")
    shape = Shape(**dict(zip((*names, "vocabulary", "max_context"), figures, strict=True)), **more)
    size = int(gigabytes * 10**9)
    return Weights(
        source="hf:org/model",
        format="safetensors",
        task=task,
        shape=shape,
        checkpoint_size=size,
        served_size=size if convertible else None,
        unconvertible=None if convertible else "cannot convert it",
    )


QWEN3 = stored(1.5, "qwen3", 28, 1024, 16, 8, 128, 3072, 151936, 40960, convertible=True)
LLAMA = stored(16.06, "llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072, convertible=True)
MINILM = stored(
    0.09, "bert", 6, 384, 12, 12, 32, 1536, 30522, 512, convertible=True, task="embed", causal=False
)
GPT_OSS = stored(
    13.8, "gpt_oss", 24, 2880, 64, 8, 64, 2880, 201088, 131072, window=128, window_layers=12, experts_used=4
)
GEMMA = stored(51.6, "gemma4", 30, 2816, 16, 8, 512, 2112, 262144, 262144, window=1024, window_layers=25)
HYBRID = stored(
    55.6, "qwen3_5", 64, 5120, 24, 4, 256, 17408, 248320, 262144, layers_without_kv=48, state_size=156893184
)
DEEPSEEK = stored(689, "deepseek_v3", 61, 7168, 128, 128, 56, 18432, 129280, 163840, latent_size=576)

# What 0.1.0 derived: nodes, GPUs on each, and the MiB of a share or of the host.
DERIVED = [
    (QWEN3, L4, "vllm", 1, 1, WHOLE),
    (QWEN3, H100, "vllm", 1, 1, 19712),
    (QWEN3, B200, "vllm", 1, 1, 19712),
    (QWEN3, L4, "llamacpp", 1, 1, 4608),
    (QWEN3, None, "llamacpp", 1, 0, 4322),
    (LLAMA, L4, "vllm", 1, 1, WHOLE),
    (LLAMA, L4, "llamacpp", 1, 1, WHOLE),
    (LLAMA, H100, "vllm", 1, 1, 34048),
    (LLAMA, H100, "llamacpp", 1, 1, 18944),
    (LLAMA, None, "llamacpp", 1, 0, 18901),
    (MINILM, L4, "vllm", 1, 1, 1792),
    (MINILM, B200, "vllm", 1, 1, 3328),
    (MINILM, L4, "llamacpp", 1, 1, 1280),
    (MINILM, None, "llamacpp", 1, 0, 221),
    (GPT_OSS, L4, "vllm", 1, 1, WHOLE),
    (GPT_OSS, B200, "vllm", 1, 1, 29696),
    (GEMMA, L4, "vllm", 1, 4, WHOLE),
    (GEMMA, H100, "vllm", 1, 1, WHOLE),
    (HYBRID, L4, "vllm", 2, 4, WHOLE),
    (HYBRID, H100, "vllm", 1, 4, WHOLE),
    (HYBRID, B200, "vllm", 1, 2, WHOLE),
    (DEEPSEEK, H100, "vllm", 2, 8, WHOLE),
    (DEEPSEEK, B200, "vllm", 1, 8, WHOLE),
]


@pytest.mark.parametrize(("weights", "kind", "engine", "nodes", "gpus", "mib"), DERIVED)
def test_a_derived_profile_needs_no_more(weights, kind, engine, nodes, gpus, mib):
    context = min(4096, weights.shape.max_context)
    now = profiles(weights, *([kind] if kind else []), hosts=[64], context=context)
    profile = next(profile for profile in now if profile.engine == engine)
    assert (profile.context, profile.slots) == (context, 256 if engine == "vllm" else 4)
    assert profile.nodes <= nodes
    assert profile.gpu_count <= gpus
    if mib != WHOLE:
        assert (profile.gpu_memory or profile.memory) <= mib * MIB


@pytest.mark.parametrize(
    "written",
    [
        {"engine": "vllm", "gpus": 1},
        {"engine": "sglang", "gpus": 1},
        {"engine": "vllm", "gpus": 2, "gpu_class": "H100"},
        {"engine": "vllm", "gpu_memory": "17GiB"},
        {"engine": "vllm", "gpus": 3, "args": ["--tensor-parallel-size", "x"]},
        {"gpus": 0, "memory": "1GiB"},
    ],
)
def test_a_written_profile_asks_for_what_it_did(written):
    now = profiles(LLAMA, L4, H100, hosts=[64], context=4096, profiles=[written])
    (before,) = profiles(LLAMA.model_copy(update={"shape": None}), context=4096, profiles=[written])
    assert [profile.model_copy(update={"slots": before.slots}) for profile in now] == [before]
