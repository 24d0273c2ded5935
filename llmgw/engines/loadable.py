"""Says why an engine cannot load a model's weights, so that `apply` can refuse before anything is copied."""

from collections.abc import Collection

from llmgw.engines.registry import ENGINES
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights


def refusal(engine: str, spec: ModelSpec, weights: Weights, versions: Collection[str]) -> str | None:
    """Gives None unless every one of `versions` is known to fail. No version at all means the default one."""
    title = ENGINES[engine].title
    if ENGINES[engine].format == "safetensors":
        if weights.format == "gguf":
            return f"its weights are GGUF, and {title} needs safetensors; write `engine: llamacpp`"
        for name, adapter in weights.adapters.items():
            if adapter.format == "gguf":
                return f"the adapter {name} is GGUF, and {title} needs PEFT's safetensors"
    return ENGINES[engine].architectures.refusal(spec, weights, versions)
