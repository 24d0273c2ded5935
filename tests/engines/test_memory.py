import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.artifacts.shape import shape_of
from llmgw.engines.fitting import need_of
from llmgw.engines.memory import Workload, kv_bytes
from llmgw.engines.registry import ENGINES
from llmgw.proto.models import Profile
from llmgw.proto.weights import Adapter, SourceFile
from tests.engines import shapes
from tests.engines.catalogue import FP8, MODELS, SEES
from tests.engines.shapes import GIB, H100, LLAMA_8B, checkpoint, quantised

LLAMA = checkpoint(LLAMA_8B, 16.06)
GGUF = quantised(LLAMA_8B, 4.9)


def need(weights, *args, engine="vllm", gpus=1, context=32768, **more):
    profile = Profile(engine=engine, gpus=gpus, context=context, args=list(args), **more)
    return need_of(Workload.of(weights), profile, H100.memory)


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
    assert shape.state_size / 2**20 == pytest.approx(50.251, abs=0.002)
    assert kv_bytes(shape, 1) == 8 * 4 * 256 * 2 * 2


def test_a_latent_and_too_few_heads_are_copied_to_every_gpu():
    latent, grouped = shape_of(shapes.DEEPSEEK_V3), shape_of(LLAMA_8B)
    assert kv_bytes(latent, 1, 8) == kv_bytes(latent, 1)
    assert [kv_bytes(grouped, 1, gpus) for gpus in (1, 8, 16)] == [131_072, 16_384, 16_384]


def test_a_window_counts_only_where_the_settings_name_its_layers():
    unsure = LLAMA_8B | {"sliding_window": 1000}
    named = unsure | {"layer_types": ["sliding_attention", "full_attention"] * 16}
    assert kv_bytes(shape_of(unsure), 9000) == 32 * 9000 * 4096
    assert kv_bytes(shape_of(named), 9000, batch=500) == 16 * (9000 + 1500) * 4096


def test_gemma_4s_sliding_and_global_layers_have_their_own_heads():
    shape = shape_of(MODELS["gemma-4-31B"])
    assert kv_bytes(shape, 5000) == 2 * 2 * (10 * 5000 * 4 * 512 + 50 * 1024 * 16 * 256)


def test_the_estimate_covers_what_vllm_measured_on_an_h100():
    # vllm-project/vllm#10511: weights, then memory outside PyTorch and peak activations, in GiB.
    for gpus, weights, other in ((1, 14.96, 1.79 + 1.26), (2, 7.48, 3.58 + 1.26)):
        estimate = need(LLAMA, gpus=gpus, context=8192)
        assert weights < estimate.weights / GIB < weights * 1.02
        assert other < estimate.overhead / GIB < other + 1


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_arguments_that_save_memory_are_followed(engine):
    usual = need(LLAMA, engine=engine)
    assert need(LLAMA, "--kv-cache-dtype", "fp8_e4m3", engine=engine).kv_cache == usual.kv_cache / 2
    assert 0.56 < need(LLAMA, "--quantization=fp8", engine=engine).weights / usual.weights < 0.62
    assert need(LLAMA, "--cpu-offload-gb", "10", engine=engine).weights == usual.weights - 10 * GIB
    assert need(LLAMA, "--dtype", "float32", engine=engine).kv_cache == 2 * usual.kv_cache


def test_a_quantised_checkpoint_is_not_made_smaller_again():
    weights = checkpoint(LLAMA_8B | FP8, 9)
    assert need(weights, "--quantization", "fp8") == need(weights)


def test_a_cache_of_a_given_size_must_hold_the_context():
    assert need(LLAMA, "--kv-cache-memory-bytes", "5G").kv_cache == 5 * GIB
    assert need(LLAMA, "--kv-cache-memory-bytes", "4g") is None


def test_each_slot_of_a_hybrid_has_a_state():
    weights = checkpoint(MODELS["Qwen3.5-27B"], 55.6)
    saved = need(weights).kv_cache - need(weights, slots=56).kv_cache
    assert saved == 200 * weights.shape.state_size
    assert need(weights, "--max-num-seqs", "56") == need(weights, slots=56)


def test_an_encoder_needs_room_unless_it_is_turned_off():
    seeing = checkpoint(LLAMA_8B | SEES, 16.06)
    assert need(seeing).overhead >= need(LLAMA).overhead + 2 * GIB
    assert need(seeing, "--language-model-only") == need(LLAMA)


def test_data_parallel_ranks_divide_the_experts_and_copy_the_rest():
    experts = checkpoint(MODELS["DeepSeek-V3"], 673)
    # 654 billion of its parameters are in routed experts, and the others take 19 GB.
    assert 654 / 8 + 19 < need(experts, "-dp", "8", gpus=8).weights / 10**9 < 120
    assert need(LLAMA, "-dp", "8", gpus=8).weights == need(LLAMA).weights


def test_adapters_and_a_projector_need_room():
    file = SourceFile(name="file", size=GIB // 2)
    adapters = {"sql": Adapter(source="hf:org/sql", format="safetensors", files=[file], rank=64)}
    # A rank of 64 on all seven matrices of Llama 8B has 168 million parameters.
    added = need(LLAMA.model_copy(update={"adapters": adapters})).weights - need(LLAMA).weights
    assert 2 * 168e6 < added < GIB
    for gpus in (0, 1):
        usual = need(GGUF, engine="llamacpp", gpus=gpus)
        for more in ({"adapters": adapters}, {"projector": file}):
            with_more = need(GGUF.model_copy(update=more), engine="llamacpp", gpus=gpus)
            assert with_more.weights == usual.weights + file.size
        assert with_more.overhead > usual.overhead


def test_llama_cpps_arguments_change_its_estimate():
    def total(*args):
        return need(GGUF, *args, engine="llamacpp", gpus=0, context=4096).total

    assert total("--parallel", "8") - total() == pytest.approx(2 * GIB, rel=0.02)
    assert total("--cache-ram", "0") < total() < total("--cache-ram", "4096") - 3 * GIB
    assert total("--cache-ram", "x") == total() < total("-ub", "2048")


def test_what_llama_cpp_keeps_off_the_gpu_is_not_counted_on_it():
    def on_gpu(*args, weights=GGUF):
        return need(weights, *args, engine="llamacpp")

    assert on_gpu("-ctk", "q8_0", "-ctv", "q8_0").kv_cache == on_gpu().kv_cache * 8.5 / 16
    assert on_gpu("-ngl", "14").weights == on_gpu().weights / 2
    assert on_gpu("--no-kv-offload").kv_cache == 0
    experts = quantised(MODELS["gpt-oss-120b"], 63)
    sizes = [on_gpu(*args, weights=experts).weights / 10**9 for args in (["--cpu-moe"], ["-ncmoe", "18"], [])]
    assert sizes == pytest.approx([2.5, 33, 63], abs=1)


def test_llama_cpp_keeps_only_the_window_of_a_sliding_layer():
    weights = quantised(MODELS["gpt-oss-20b"], 12)
    whole = need(weights, "--swa-full", engine="llamacpp").kv_cache
    assert 0.5 < need(weights, engine="llamacpp").kv_cache / whole < 0.52


@pytest.mark.parametrize(
    ("name", "more", "engine", "args", "sizes"),
    [
        ("Qwen3.5-27B", {}, "vllm", [], [1, 2, 4, 8]),
        # Nemotron's 8 groups of Mamba heads cannot be cut further, though its attention heads could.
        ("Nemotron-3-Nano", {}, "vllm", [], [1, 2, 4, 8]),
        # Its shared expert, 512 wide, is four blocks of FP8.
        ("Qwen3.5-35B-A3B", FP8, "vllm", [], [1, 2, 4]),
        ("Qwen3.5-35B-A3B", {}, "vllm", [], [1, 2, 4, 8, 16]),
        # Its experts are 12 blocks wide. Only vLLM cuts through a block.
        ("MiniMax-M2.5", {}, "vllm", [], [1, 2, 4, 8, 16]),
        ("MiniMax-M2.5", {}, "sglang", [], [1, 2, 4]),
        ("MiniMax-M2.5", {}, "sglang", ["--ep-size", "2"], [1, 2, 4, 8]),
    ],
)
def test_tensor_parallel_sizes_divide_heads_and_quantised_blocks(name, more, engine, args, sizes):
    shape, memory = shape_of(MODELS[name] | more), ENGINES[engine].memory
    profiles = [Profile(engine=engine, gpus=gpus, args=args) for gpus in range(1, 17)]
    assert [profile.gpus for profile in profiles if memory.can_split(shape, profile)] == sizes


@given(
    st.sampled_from(sorted(MODELS)),
    st.sampled_from(sorted(ENGINES)),
    st.floats(1, 1000),
    st.sampled_from([1, 2, 8]),
    st.integers(16, 2**20),
)
def test_what_is_sure_is_never_more_than_the_estimate(name, engine, gigabytes, gpus, context):
    work = Workload.of(checkpoint(MODELS[name], gigabytes, convertible=True))
    profile = Profile(engine=engine, gpus=gpus, context=context)
    assert ENGINES[engine].memory.least(work, profile) <= need_of(work, profile).total
