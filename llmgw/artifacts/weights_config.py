"""What a Transformers checkpoint's settings say of its task, whatever its architecture."""

from typing import Any

from llmgw.artifacts.tree import Tree
from llmgw.proto.weights import Task

_GENERATING = ("LMHeadModel", "LMModel", "ChatModel", "OmniModel", "UltravoxModel", "MossAudioModel")
"""A bare `XModel` has no head to predict with, but the classes that end so have one."""


def _named(config: dict[str, Any], *endings: str) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and any(str(name).endswith(endings) for name in names)


def classes_of(config: dict[str, Any]) -> list[str]:
    names = config.get("architectures")
    return [name for name in names if str(name).isidentifier()][:16] if isinstance(names, list) else []


def modules_of(tree: Tree) -> dict[str, str]:
    """The steps that sentence-transformers runs: the kind of each, under its folder."""
    steps = tree.json("modules.json", list, optional=True)
    return {
        str(step.get("path")): str(step.get("type")).rpartition(".")[2]
        for step in steps
        if isinstance(step, dict)
    }


def pooling_of(tree: Tree) -> str:
    """How a causal model's tokens become one embedding, by llama.cpp's name for it."""
    for folder, kind in modules_of(tree).items():
        if kind == "Pooling":
            settings = tree.json(f"{folder}/config.json", optional=True)
            for mode, key in (("mean", "pooling_mode_mean_tokens"), ("cls", "pooling_mode_cls_token")):
                if settings.get(key) or settings.get("pooling_mode") == mode:
                    return mode
    return "last"


def task_of(tree: Tree, config: dict[str, Any]) -> Task:
    if _named(config, "ForSequenceClassification", "ForRanking"):
        return "rerank"
    if tree.json("config_sentence_transformers.json", optional=True).get("model_type") == "CrossEncoder":
        return "rerank"
    if "Pooling" in modules_of(tree).values():
        return "embed"
    bare = _named(config, "Model", "ForMaskedLM") and not _named(config, *_GENERATING)
    return "embed" if bare else "generate"
