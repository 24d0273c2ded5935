"""The flags that keep an engine from kernels that it would download. tests/real_engines shows that they do."""

import pytest

from llmgw.engines.registry import ENGINES
from llmgw.engines.sglang import kernels as sglang
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights
from tests.engines.quantized import CHECKPOINTS

GLM_PREFILL = "--attention-config.mla_prefill_backend=FLASH_ATTN"


def added(engine, weights, capability, *args):
    """What the GPU's capability adds to the model's arguments."""
    spec, profile = ModelSpec(name="m", source="hf:any/name"), Profile(engine=engine, args=list(args))
    model_args = ENGINES[engine].command.model_args
    usual = model_args(spec, weights, profile, None)
    return " ".join(model_args(spec, weights, profile, capability)[len(usual) :])


@pytest.mark.parametrize("capability", ["10.0", "10.3"])
@pytest.mark.parametrize(
    ("engine", "name", "flags"),
    [
        ("vllm", "dense", ""),
        ("vllm", "bf16", "--moe-backend triton"),
        ("vllm", "nvfp4", "--moe-backend cutlass"),
        ("vllm", "modelopt", "--moe-backend marlin"),
        ("vllm", "gpt-oss", "--moe-backend marlin"),
        ("vllm", "latent", "--moe-backend triton --attention-backend CUTLASS_MLA"),
        ("vllm", "glm-sparse", f"--moe-backend triton --attention-backend FLASHMLA_SPARSE {GLM_PREFILL}"),
        ("vllm", "deepseek-v4", "--moe-backend deep_gemm"),
        ("sglang", "dense", "--attention-backend flashinfer"),
        ("sglang", "nvfp4", "--attention-backend flashinfer --moe-runner-backend flashinfer_cutlass"),
        ("sglang", "gpt-oss", "--attention-backend triton --moe-runner-backend marlin"),
        ("sglang", "latent", "--attention-backend triton --moe-runner-backend triton"),
        ("sglang", "deepseek-v4", "--moe-runner-backend deep_gemm"),
    ],
)
def test_a_b200_gets_kernels_that_suit_the_model(engine, name, flags, capability):
    assert added(engine, CHECKPOINTS[name].weights, capability) == flags


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("capability", ["8.0", "9.0"])
def test_older_gpus_keep_the_engines_own_choice(engine, capability):
    assert {added(engine, each.weights, capability) for each in CHECKPOINTS.values()} == {""}


def test_smaller_blackwell_gpus_need_help_only_with_nvfp4_experts_in_sglang():
    helped = {
        (engine, name)
        for engine in ("vllm", "sglang")
        for name, checkpoint in CHECKPOINTS.items()
        if added(engine, checkpoint.weights, "12.0")
    }
    assert helped == {("sglang", "nvfp4"), ("sglang", "mixed"), ("sglang", "modelopt")}


@pytest.mark.parametrize(
    ("engine", "args", "absent", "kept"),
    [
        ("vllm", ["--moe-backend=auto"], "--moe-backend", "--attention-backend"),
        ("vllm", ["--kernel-config", '{"moe_backend": "marlin"}'], "--moe-backend", "--attention-backend"),
        ("vllm", ["--attention_backend", "TRITON_MLA"], "--attention-backend", "--moe-backend"),
        ("vllm", ["--attention-config.backend=TRITON_MLA"], "--attention-backend", GLM_PREFILL),
        ("vllm", ["-ac", '{"flash_attn_version": 4}'], GLM_PREFILL, "--attention-backend"),
        ("vllm", ["-ac.mla_prefill_backend", "FLASHINFER"], GLM_PREFILL, "--attention-backend"),
        ("sglang", ["--attention-backend", "fa4"], "--attention-backend", "--moe-runner-backend"),
        ("sglang", ["--moe-runner-backend", "auto"], "--moe-runner-backend", "--attention-backend"),
        ("sglang", ["--moe-a2a-backend", "deepep"], "--moe-runner-backend", "--attention-backend"),
    ],
)
def test_the_operators_own_choice_wins_and_the_others_stay(engine, args, absent, kept):
    weights = CHECKPOINTS["glm-flash"].weights
    assert absent in added(engine, weights, "10.0")
    assert absent not in added(engine, weights, "10.0", *args)
    assert kept in added(engine, weights, "10.0", *args)


def test_a_quantisation_in_args_decides_the_kernels():
    flags = added("vllm", CHECKPOINTS["modelopt"].weights, "10.0", "--quantization", "modelopt_fp4")
    assert flags == "--moe-backend cutlass"


def test_weights_of_unknown_shape_may_have_experts():
    assert added("vllm", Weights(source="shared:/m", format="safetensors"), "10.0") == "--moe-backend triton"


def test_sparse_attention_in_sglang_is_kept_from_its_dense_kernel():
    def env(capability):
        args = sglang.offline_args(CHECKPOINTS["sparse"].weights, Profile(engine="sglang"), capability)
        return sglang.offline_env(Profile(engine="sglang", args=args))

    assert env("10.0") == {"SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0"}
    assert env("9.0") == {}
