import pytest

from llmgw.artifacts.shape import shape_of
from llmgw.engines.derive import need_of
from llmgw.engines.memory import Workload, kv_bytes
from llmgw.engines.profiles import memory_need
from llmgw.proto.models import Profile
from tests.engines import shapes
from tests.engines.shapes import GIB, H100, LLAMA_8B, checkpoint, quantised


@pytest.mark.parametrize(
    ("settings", "published"),
    [(shapes.DEEPSEEK_V3, 70_272), (shapes.QWEN_72B, 327_680), (shapes.LLAMA_405B, 516_096)],
    ids=["MLA", "GQA, Qwen", "GQA, Llama"],
)
def test_a_token_takes_what_deepseek_published(settings, published):
    # "Insights into DeepSeek-V3" (ISCA 2025), table 1.
    assert kv_bytes(shape_of(settings), 1) == published


def test_a_mixture_of_experts_takes_what_sglang_allocated():
    # The log in kvcache-ai/ktransformers#1971 has 5.60 GiB each of keys and values for 122,420 tokens.
    assert round(kv_bytes(shape_of(shapes.QWEN3_30B_A3B), 122_420) / 2 / GIB, 2) == 5.60


def test_a_hybrids_state_is_what_llama_cpp_saved():
    # The log in lmstudio-ai/lmstudio-bug-tracker#1563 has checkpoints of 50.251 MiB, with their header.
    shape = shape_of({"text_config": shapes.QWEN35_9B})
    assert kv_bytes(shape, 0) / 2**20 == pytest.approx(50.251, abs=0.002)
    assert kv_bytes(shape, 1) - kv_bytes(shape, 0) == 8 * 4 * 256 * 2 * 2


def test_a_latent_and_too_few_heads_are_copied_to_every_gpu():
    latent, grouped = shape_of(shapes.DEEPSEEK_V3), shape_of(LLAMA_8B)
    assert kv_bytes(latent, 1, 8) == kv_bytes(latent, 1)
    assert [kv_bytes(grouped, 1, gpus) for gpus in (1, 8, 16)] == [131_072, 16_384, 16_384]


def test_a_window_counts_only_where_the_settings_name_its_layers():
    unsure = LLAMA_8B | {"sliding_window": 1000}
    named = unsure | {"layer_types": ["sliding_attention", "full_attention"] * 16}
    assert kv_bytes(shape_of(unsure), 9000) == 32 * 9000 * 4096
    assert kv_bytes(shape_of(named), 9000, batch=500) == 16 * (9000 + 1500) * 4096


def test_the_estimate_covers_what_vllm_measured_on_an_h100():
    # vllm-project/vllm#10511: weights, then memory outside PyTorch and peak activations, in GiB.
    work = Workload.of(checkpoint(LLAMA_8B, 16.06), 8192)
    for gpus, weights, other in ((1, 14.96, 1.79 + 1.26), (2, 7.48, 3.58 + 1.26)):
        need = need_of(work, Profile(engine="vllm", gpus=gpus), H100.memory)
        assert weights < need.weights / GIB < weights * 1.05
        assert need.overhead / GIB > other + 3


def test_llama_cpps_arguments_change_its_estimate():
    def need(*args):
        return memory_need(quantised(LLAMA_8B, 4.9), 4096, Profile(args=list(args)))

    assert need("--parallel", "8") - need() == pytest.approx(2 * GIB, rel=0.01)
    assert need("--cache-ram", "0") < need() < need("--cache-ram", "4096") - 3 * GIB
    assert need("--cache-ram", "x") == need() < need("-ub", "2048")
