"""Reads which parts of a checkpoint come with Python code of their own, and names the files that this code needs."""

import re
from typing import Any

from llmgw.artifacts.tree import Tree
from llmgw.artifacts.weights_config import classes_of
from llmgw.proto.weights import CodePart, OwnCode
from llmgw.util.errors import BadInput, Refused

_MAX_FILES = 500
_PROCESSOR_SETTINGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "tokenizer_config.json",
    "config.json",
)
# The code, and the kinds of file that tokenizers and processors keep beside it. None of them is a pickle.
FILES = re.compile(
    r"([^/]+/)?[^/]+\.py|[^/]+\.(tiktoken|model|spm|vocab|bpe|jinja|json)|[^/]*(vocab|merges|token)[^/]*\.txt"
)
_SURELY_THE_MODELS = re.compile(r"[^/]+\.(py|tiktoken|model|spm|vocab|bpe|jinja)|[^/]*(vocab|merges)[^/]*")
_NOT_FOR_CODE = re.compile(r".*\.index\.json|adapter_config\.json|params\.json")


def files(tree: Tree) -> set[str]:
    names = {name for name in tree.names if FILES.fullmatch(name) and not _NOT_FOR_CODE.fullmatch(name)}
    if len(names) > _MAX_FILES:
        raise Refused(
            f"{tree.label} holds over {_MAX_FILES} files of code and settings; name a model's own folder"
        )
    if not tree.remote:
        names = _those_in_use(tree, names)
    return {name for name in names if not name.endswith(".json") or _is_json(tree, name)}


def _those_in_use(tree: Tree, names: set[str]) -> set[str]:
    """A working folder may also hold data and credentials. Of such files, only those that the code names are taken."""
    sure = {name for name in names if _SURELY_THE_MODELS.fullmatch(name)}
    readers = [name for name in sure if name.endswith(".py")]
    readers += [name for name in _PROCESSOR_SETTINGS if name in tree.names]
    words = set(re.findall(rb"[\w.-]+", b" ".join(map(tree.whole, readers))))
    words |= {part for word in words for part in word.split(b".")}
    return sure | {name for name in names if name.partition("/")[0].encode() in words}


def _is_json(tree: Tree, name: str) -> bool:
    """A file of results or examples may not parse, or be too large, and must not keep the model from being served."""
    try:
        tree.json(name, object)
    except BadInput:
        return False
    return True


def of_checkpoint(tree: Tree) -> OwnCode | None:
    """Follows `auto_map` to the places where Transformers' Auto classes look for it."""
    settings = {name: tree.json(name, optional=True) for name in _PROCESSOR_SETTINGS}
    config, tokenizer = settings["config.json"], settings["tokenizer_config.json"]
    model_type = _name(config.get("model_type"))
    models = [target for auto, target in _auto_map(config).items() if auto.startswith("AutoModel")]
    processors = [_auto_map(each).get("AutoProcessor") for each in settings.values()]
    processor_classes = [each.get("processor_class") for each in settings.values()]
    found: dict[CodePart, tuple[object, object]] = {
        "config": (_auto_map(config).get("AutoConfig"), model_type),
        "model": (_first(models), _first(classes_of(config))),
        "tokenizer": (_auto_map(tokenizer).get("AutoTokenizer"), tokenizer.get("tokenizer_class")),
        "processor": (_first(processors), _first(processor_classes)),
    }
    parts, elsewhere = {}, {}
    for part, (target, name) in found.items():
        # A tokenizer names a slow class and a fast one, and the fast one is preferred.
        reference = _first(target[::-1]) if isinstance(target, list) else target
        if isinstance(reference, str):
            parts[part] = _name(name)
            if "--" in reference:
                elsewhere[part] = _name(reference.partition("--")[0])
    if not parts:
        return None
    usual = "tokenizer.json" in tree.names or "tokenizer.model" in tree.names
    return OwnCode(model_type=model_type, parts=parts, elsewhere=elsewhere, usual_vocabulary=usual)


def _auto_map(settings: dict[str, Any]) -> dict[str, Any]:
    given = settings.get("auto_map")
    if isinstance(given, list):  # The older form, which only tokenizers have.
        return {"AutoTokenizer": given}
    return given if isinstance(given, dict) else {}


def _first(values: list[Any]) -> Any:
    return next(filter(None, values), None)


def _name(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w./-]{1,200}", value) else ""
