"""What an engine that is built on Transformers loads without a checkpoint's own code."""

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from llmgw.engines.arguments import arguments_of, flags_of
from llmgw.engines.cuda import numbers
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import CodePart, OwnCode, Weights

TABLE = "architectures.toml"
"""In the engine's folder. `python -m tests.artifacts.known_models` writes it from the real engine."""

_OVERRIDES = {"--hf-overrides", "--json-model-override-args"}
_FLAGS_THAT_REPLACE: dict[CodePart, set[str]] = {
    "config": {*_OVERRIDES, "--hf-config-path"},
    "model": {*_OVERRIDES, "--hf-config-path"},
    "tokenizer": {"--tokenizer", "--tokenizer-path", "--tokenizer-mode"},
    "processor": {"--language-model-only", "--limit-mm-per-prompt"},
}


@dataclass(frozen=True)
class KnownModels:
    """Lists the models, tokenizers and processors that one version of an engine has its own code for."""

    version: str
    model_types: frozenset[str]
    model_classes: frozenset[str]
    tokenizer_classes: frozenset[str]
    types_with_tokenizer: frozenset[str]
    processor_classes: frozenset[str]
    types_with_processor: frozenset[str]


@cache
def known_to(engine: str) -> KnownModels:
    table = tomllib.loads(files(f"llmgw.engines.{engine}").joinpath(TABLE).read_text())
    return KnownModels(table["version"], **{key: frozenset(names) for key, names in table["names"].items()})


def parts_needing_code(known: KnownModels, code: OwnCode, classes: list[str]) -> list[CodePart]:
    """Transformers asks for trust only where a checkpoint has code for a part and it has none itself."""
    # An engine adds a pooler or a scoring head to a causal model that it knows.
    causal = [re.sub(r"(For[A-Z]\w*|Model)$", "ForCausalLM", name) for name in classes]
    has_its_own: dict[CodePart, bool] = {
        "config": code.model_type in known.model_types,
        "model": not classes or not known.model_classes.isdisjoint([*classes, *causal]),
        # From a bare tiktoken vocabulary it would make a tokenizer all the same, and guess how that splits text.
        "tokenizer": code.parts.get("tokenizer", "").removesuffix("Fast") in known.tokenizer_classes
        or (code.model_type in known.types_with_tokenizer and code.usual_vocabulary),
        "processor": code.parts.get("processor") in known.processor_classes
        or code.model_type in known.types_with_processor,
    }
    return [part for part in code.parts if not has_its_own[part]]


def code_refusal(
    title: str, known: KnownModels, spec: ModelSpec, weights: Weights, versions: Collection[str]
) -> str | None:
    if (code := weights.own_code) is None:
        return None
    flags = set(flags_of(spec))
    if not re.search(r"architectures|model_type|auto_map", " ".join(arguments_of(spec))):
        flags -= _OVERRIDES
    used = [part for part in code.parts if flags.isdisjoint(_FLAGS_THAT_REPLACE[part])]
    needed = [part for part in parts_needing_code(known, code, weights.classes) if part in used]
    # Another version knows other models, so only the engine's own start can judge there.
    is_judged = all(numbers(version) == numbers(known.version) for version in versions)
    if is_judged and (elsewhere := [part for part in needed if part in code.elsewhere]):
        return _elsewhere(elsewhere[0], code)
    if spec.trust_remote_code:
        # With trust, Transformers prefers the checkpoint's code to its own. An engine keeps its own model class.
        if elsewhere := [part for part in used if part in code.elsewhere and part != "model"]:
            return (
                f"{_elsewhere(elsewhere[0], code)}; or remove `trust_remote_code`, if {title} knows the model"
            )
        return None
    if is_judged and needed:
        return (
            f"{title} {known.version} needs the repository's own Python code for its {' and '.join(needed)}; "
            "read that code, and if you trust it to run on your nodes, set `trust_remote_code: true`"
        )
    return None


def _elsewhere(part: CodePart, code: OwnCode) -> str:
    repository = code.elsewhere[part]
    return (
        f"the code of its {part} is in the repository {repository}, and engines run offline; "
        f"put the model and that repository's Python files in one folder, delete `{repository}--` from each "
        "auto_map, and give the folder as `source`, with `trust_remote_code: true`"
    )


def adapter_refusal(
    title: str, lacking: Mapping[str, str], weights: Weights, default: str, versions: Collection[str]
) -> str | None:
    """`lacking` describes each feature of PEFT that the `default` version does not have, and so no older one."""
    if any(not numbers(version) or numbers(version) > numbers(default) for version in versions):
        return None
    for name, adapter in weights.adapters.items():
        for feature in adapter.features:
            if feature in lacking:
                return (
                    f"the adapter {name} has {lacking[feature]}, which {title} cannot apply; "
                    "merge it into its base model with PEFT's merge_and_unload(), and serve that"
                )
    return None


BEYOND_LORA = {
    "use_dora": "DoRA (use_dora)",
    "use_qalora": "QALoRA (use_qalora)",
    "use_bdlora": "block-diagonal LoRA (use_bdlora)",
    "bias": "trained biases (bias)",
    "lora_bias": "biases of its own (lora_bias)",
    "modules_to_save": "whole modules (modules_to_save)",
    "trainable_token_indices": "trained tokens (trainable_token_indices)",
    "alora_invocation_tokens": "activated LoRA (alora_invocation_tokens)",
    "layer_replication": "repeated layers (layer_replication)",
    "init_lora_weights": "a start that changes the base model (init_lora_weights)",
}
"""What neither vLLM nor SGLang applies. They refuse some, and answer as if the others were not there."""
