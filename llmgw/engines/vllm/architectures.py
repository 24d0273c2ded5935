"""Which models and adapters vLLM can load."""

from collections.abc import Collection

from llmgw.engines.known_models import BEYOND_LORA, adapter_refusal, code_refusal, known_to
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights


def refusal(spec: ModelSpec, weights: Weights, versions: Collection[str]) -> str | None:
    known = known_to("vllm")
    if why := code_refusal("vLLM", known, spec, weights, versions):
        return why
    return adapter_refusal("vLLM", BEYOND_LORA, weights, known.version, versions)
