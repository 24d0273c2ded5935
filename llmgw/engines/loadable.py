"""Says why an engine cannot load a model's weights, so that `apply` can refuse before anything is copied."""

from collections.abc import Collection

from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights


def refusal(engine: str, spec: ModelSpec, weights: Weights, versions: Collection[str]) -> str | None:
    """`versions` are those of the engine on the fleet's nodes. None means that nothing is known against it."""
    title = ENGINES[engine].title
    if ENGINES[engine].format == "gguf":
        return weights.unconvertible
    if weights.format == "gguf":
        return f"its weights are GGUF, and {title} needs safetensors; write `engine: llamacpp`"
    for name, adapter in weights.adapters.items():
        if adapter.format == "gguf":
            return f"the adapter {name} is GGUF, and {title} needs PEFT's safetensors"
    return None
