"""The kernels that SGLang must be told to use, because its own choice would need a download."""

from llmgw.engines import arguments, blackwell
from llmgw.engines.families import has_architecture
from llmgw.proto.models import Profile
from llmgw.proto.weights import Weights

_EXPERTS = {
    "": "triton",
    "fp8": "triton",
    "nvfp4": "flashinfer_cutlass",
    "mxfp8": "deep_gemm",
    # Only Marlin takes every kind that these names can stand for.
    **dict.fromkeys(("modelopt", "mixed_precision", "mxfp4"), "marlin"),
}
"""By quantisation. For the others, such as AWQ, SGLang's own choice needs no download."""
_MAY_BE_NVFP4 = ("nvfp4", "modelopt", "mixed_precision")
_OWN_ATTENTION = ("deepseekv4", "mimov2", "inkling", "minimaxm3", "hyv4", "falconh1", "jet")
"""Architectures for which it chooses attention that needs no download."""
_TRITON_ATTENTION = (
    *("gptoss", "gemma4", "diffusiongemma", "llama4", "olmo", "exaone", "graniteswa", "granitemoeswa"),
    *("qwen3next", "qwen35", "qwen4", "interns2"),
)
"""Those for which it refuses FlashInfer's, or falls back to Triton's itself."""
_SPARSE_PREFILL = "--dsa-prefill-backend"


def offline_args(weights: Weights, profile: Profile, capability: str | None) -> list[str]:
    quantization, experts = blackwell.quantization(weights, profile), _experts(weights, profile)
    wanted: dict[str, str | None] = {}
    if blackwell.needs_downloads(capability):
        wanted |= {**_attention(weights), "--moe-runner-backend": experts}
        if quantization == "fp8" and has_architecture(weights, "longcat"):
            wanted["--fp8-gemm-backend"] = "triton"
    elif capability and capability.startswith("12.") and quantization in _MAY_BE_NVFP4:
        # For these experts it falls back to the kernels of 10.x, which would not even run here.
        wanted["--moe-runner-backend"] = experts
    line = []
    for flag, value in wanted.items():
        if value and not arguments.has(profile, flag):
            line += [flag, value]
    return line


def offline_env(profile: Profile) -> dict[str, str]:
    """For a profile that has `offline_args`.

    Whatever the flags say, sparse attention reads a short prompt with a dense kernel, which is a download.
    """
    if arguments.value_in(profile, _SPARSE_PREFILL) in (None, "trtllm"):
        return {}
    return {"SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0"}


def _attention(weights: Weights) -> dict[str, str]:
    if has_architecture(weights, *_OWN_ATTENTION):
        return {}
    if blackwell.has_sparse_attention(weights):
        return {_SPARSE_PREFILL: "flashmla_sparse", "--dsa-decode-backend": "flashmla_kv"}
    # With latent attention FlashInfer chooses anew for each batch, and for some it would choose a download.
    if has_architecture(weights, *_TRITON_ATTENTION) or (weights.shape and weights.shape.latent_size):
        return {"--attention-backend": "triton"}
    return {"--attention-backend": "flashinfer"}


def _experts(weights: Weights, profile: Profile) -> str | None:
    # With another way to send tokens to the experts, SGLang chooses kernels that suit that way.
    dispatch = arguments.value_in(profile, "--moe-a2a-backend") or "none"
    if dispatch != "none" or not blackwell.may_have_experts(weights):
        return None
    quantization = blackwell.quantization(weights, profile)
    if quantization == "fp8" and blackwell.may_have_fp4_experts(weights):
        return "deep_gemm"
    if quantization == "compressed-tensors" and has_architecture(weights, "kimik3"):
        return "marlin"
    if quantization == "compressed-tensors" and weights.shape and weights.shape.latent_size:
        return "triton"
    return _EXPERTS.get(quantization)
