"""What a Transformers checkpoint's settings say of its task, whatever its architecture."""

from typing import Any

from llmgw.artifacts.tree import Tree
from llmgw.proto.weights import Task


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


def task_of(tree: Tree, config: dict[str, Any]) -> Task:
    if _named(config, "ForSequenceClassification", "ForRanking"):
        return "rerank"
    if tree.json("config_sentence_transformers.json", optional=True).get("model_type") == "CrossEncoder":
        return "rerank"
    if "Pooling" in modules_of(tree).values():
        return "embed"
    # A bare `XModel` has no head to predict with. ChatGLM is the one that has all the same.
    bare = _named(config, "Model", "ForMaskedLM") and not _named(config, "LMHeadModel", "ChatGLMModel")
    return "embed" if bare else "generate"
