"""What vLLM and SGLang have in common on B200-class GPUs.

There both prefer FlashInfer's TensorRT-LLM kernels, which are in no wheel on the package index. FlashInfer would
download them as the engine starts, and an engine may download nothing.
"""

from llmgw.engines import arguments
from llmgw.engines.families import has_architecture
from llmgw.proto.models import Profile
from llmgw.proto.weights import Weights


def needs_downloads(capability: str | None) -> bool:
    """Those kernels are only for 10.x. Blackwell's smaller GPUs, 12.x, have others."""
    return capability is not None and capability.startswith("10.")


def may_have_experts(weights: Weights) -> bool:
    """A doubt counts as yes, since a model without experts ignores the choice of their kernels."""
    shape = weights.shape
    return shape is None or bool(shape.experts_used or shape.expert_width)


def quantization(weights: Weights, profile: Profile) -> str:
    """As `Shape.quantization`, and "modelopt" for one of NVIDIA's whose kind is not known."""
    if given := arguments.value_in(profile, "--quantization"):
        return {"modelopt_fp4": "nvfp4", "modelopt_fp8": "fp8", "modelopt_mixed": "modelopt"}.get(
            given, given
        )
    named = weights.shape.quantization if weights.shape else ""
    if not named and any(file.name == "hf_quant_config.json" for file in weights.files):
        return "modelopt"
    return "fp8" if named.startswith("fp8") else named


def may_have_fp4_experts(weights: Weights) -> bool:
    """Whether a checkpoint that calls itself FP8 may keep its experts in four bits."""
    return has_architecture(weights, "deepseekv4", "mimov2", "bailingmoev3")


def has_sparse_attention(weights: Weights) -> bool:
    """Whether it is latent attention with an index that picks the tokens, as in DeepSeek-V3.2."""
    return bool(weights.shape and weights.shape.latent_size and weights.shape.index_size)
