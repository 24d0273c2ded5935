"""The kernels that vLLM must be told to use, because its own choice would need a download.

It sees for itself that ordinary attention cannot have them, but not for latent attention or for experts. Its dense
layers, linear attention and fused all-reduce use kernels that are compiled on the node.
"""

import re

from llmgw.engines import arguments, blackwell
from llmgw.engines.families import has_architecture
from llmgw.proto.models import Profile
from llmgw.proto.weights import Weights

_EXPERTS = {
    "": "triton",
    "fp8": "triton",
    "nvfp4": "cutlass",
    # Only Marlin takes every kind that these names can stand for.
    **dict.fromkeys(("modelopt", "mixed_precision", "compressed-tensors", "mxfp4", "mxfp8"), "marlin"),
}
"""By quantisation. For the others, such as AWQ, vLLM's own choice needs no download."""
_LATENT_ATTENTION = {512 + 64: "CUTLASS_MLA", 256 + 64: "TRITON_MLA"}
_SPARSE_ATTENTION = {512 + 64: "FLASHMLA_SPARSE"}
"""Both by `Shape.latent_size`."""


def offline_args(weights: Weights, profile: Profile, capability: str | None) -> list[str]:
    if not blackwell.needs_downloads(capability):
        return []
    line = []
    experts, attention = _experts(weights, profile), _attention(weights)
    if experts and not (arguments.has(profile, "--moe-backend") or _configures(profile, "moe_backend")):
        line += ["--moe-backend", experts]
    if attention and not (arguments.has(profile, "--attention-backend") or _configures(profile, "backend")):
        line += ["--attention-backend", attention]
    # Only for the size of GLM's heads does it prefer a download for the prompt too. This form of the flag would
    # replace the operator's JSON.
    whole_config = any(arg.partition("=")[0] in ("--attention-config", "-ac") for arg in profile.args)
    if has_architecture(weights, "glm4moelite", "glmmoedsa") and not (
        whole_config or _configures(profile, "mla_prefill_backend")
    ):
        line += ["--attention-config.mla_prefill_backend=FLASH_ATTN"]
    return line


def _configures(profile: Profile, key: str) -> bool:
    """Whether `args` set a key of one of vLLM's configurations, as `--flag.key` or in JSON."""
    return any(re.search(rf'^-[\w-]+\.{key}(=|$)|"{key}"', arg) for arg in profile.args)


def _experts(weights: Weights, profile: Profile) -> str | None:
    if not blackwell.may_have_experts(weights):
        return None
    quantization = blackwell.quantization(weights, profile)
    if quantization == "fp8" and blackwell.may_have_fp4_experts(weights):
        return "deep_gemm"
    if quantization in ("nvfp4", "modelopt") and has_architecture(weights, "inkling"):
        return "flashinfer_cutlass"  # Some of its experts are not quantised, and only this takes both kinds.
    return _EXPERTS.get(quantization)


def _attention(weights: Weights) -> str | None:
    if weights.shape is None or has_architecture(weights, "deepseekv4"):  # It has kernels of its own.
        return None
    by_size = _SPARSE_ATTENTION if blackwell.has_sparse_attention(weights) else _LATENT_ATTENTION
    return by_size.get(weights.shape.latent_size)
