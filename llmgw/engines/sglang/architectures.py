"""Which models and adapters SGLang can load."""

from collections.abc import Collection

from llmgw.engines.known_models import BEYOND_LORA, adapter_refusal, code_refusal, known_to
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Source, Weights

_LACKING = BEYOND_LORA | {
    # It scales every adapter by lora_alpha / r, and would give these the wrong strength.
    "use_rslora": "rank-stabilised scaling (use_rslora)",
    "rank_pattern": "several ranks (rank_pattern)",
    "alpha_pattern": "several scales (alpha_pattern)",
    "target_modules_pattern": "a pattern in place of a list of target_modules",
}
_MISTRAL_NAMES = ("mistral-large-3", "mistral-small-4", "leanstral")
"""It reads params.json only where the folder's path holds one of these."""


def refusal(spec: ModelSpec, weights: Weights, versions: Collection[str]) -> str | None:
    if weights.mistral_format and not _is_known_by_its_path(weights):
        return (
            "its files are in Mistral's own format, which SGLang reads only from a shared: folder that is named "
            "after Mistral Large 3, Mistral Small 4 or Leanstral; write `engine: vllm`"
        )
    taken = _pooling(weights)
    if weights.task == "embed" and weights.own_pooling not in (None, taken):
        return (
            f"its embeddings are made with {weights.own_pooling} pooling, but SGLang would use {taken} pooling and "
            "give wrong vectors; write `engine: vllm`"
        )
    known = known_to("sglang")
    if why := code_refusal("SGLang", known, spec, weights, versions):
        return why
    return adapter_refusal("SGLang", _LACKING, weights, known.version, versions)


def _pooling(weights: Weights) -> str:
    """It goes by the architecture, whatever the checkpoint's own settings say."""
    architecture = weights.shape.architecture if weights.shape else ""
    if architecture == "gemma3_text" or architecture.startswith("embedding_gemma"):
        return "mean"
    return "cls" if "bert" in architecture or architecture == "lfm2" else "last"


def _is_known_by_its_path(weights: Weights) -> bool:
    source = Source.parse(weights.source)
    return source.scheme == "shared" and any(name in source.location.lower() for name in _MISTRAL_NAMES)
