"""Mistral's own format: params.json, consolidated tensors, and a tokenizer that needs no chat template."""

import re
from typing import Any

from llmgw.artifacts.tree import Tree

PARAMS = "params.json"
INDEX = "consolidated.safetensors.index.json"
TENSORS = re.compile(r"consolidated[^/]*\.safetensors")
TOKENIZER = re.compile(r"tekken\.json|tokenizer\.model\.v[0-9]+(m[0-9]+)?")

DEFAULT_CONTEXT = 128_000
"""What vLLM assumes when no file gives one."""


def has_tensors(tree: Tree) -> bool:
    """This is how vLLM detects the format."""
    return PARAMS in tree.names and any(map(TENSORS.fullmatch, tree.names))


def has_tokenizer(tree: Tree) -> bool:
    return any(map(TOKENIZER.fullmatch, tree.names))


def settings_of(tree: Tree) -> dict[str, Any]:
    """params.json, with what vLLM adds to it: the class that runs it, and a context where it names none."""
    params: dict[str, Any] = tree.json(PARAMS)
    config = tree.json("config.json", optional=True)
    context = (
        params.get("max_position_embeddings")
        or (_section(config, "text_config") or config).get("max_position_embeddings")
        or DEFAULT_CONTEXT
    )
    added = {"architectures": [_class_of(params)], "max_position_embeddings": context}
    return {"model_type": "mistral"} | params | added


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key)
    return section if isinstance(section, dict) else {}


def _class_of(params: dict[str, Any]) -> str:
    multimodal = _section(params, "multimodal")
    if params.get("vision_encoder") or multimodal.get("vision_encoder_args"):
        return "PixtralForConditionalGeneration"
    if multimodal.get("whisper_model_args"):
        return "VoxtralForConditionalGeneration"
    if params.get("model_type") == "mamba":
        return "Mamba2ForCausalLM"
    if _section(params, "moe").get("num_shared_experts"):
        return "MistralLarge3ForCausalLM"
    return "MixtralForCausalLM" if params.get("moe") else "MistralForCausalLM"
