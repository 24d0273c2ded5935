"""Finds the model or the adapter that a source holds, and pins it. It reads only headers and settings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmgw.artifacts import adapters, file_kinds, gguf_files, gguf_model, gguf_projector, weights_checkpoint
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.convert.conversion import OUTPUT_TYPES
from llmgw.artifacts.gguf_files import Role, having
from llmgw.artifacts.gguf_header import read_header
from llmgw.artifacts.layout import parts_of
from llmgw.artifacts.tree import LocalTree, Tree, plain_name
from llmgw.proto.weights import Adapter, Selection, Source, Weights
from llmgw.util.errors import BadInput, NotFound, Refused
from llmgw.util.files import explained

_SURELY_A_FILE = re.compile(r"(?i:.+\.gguf)|(sha256-)?[0-9a-f]{64}")
"""The names of GGUF files, also in the stores of Ollama and of the Hub's client."""
_PICKLE = re.compile(r"[^/]*(model|consolidated)[^/]*\.(bin|pt|pth|ckpt)")


def model(cache: Cache, text: str, selection: Selection) -> Weights:
    """Pins a path, or a repository at a commit."""
    source = Source.parse(text)
    if _is_unseen(source):
        return Weights(source=text, format="gguf")
    with _opened(cache, source) as (tree, named):
        if named:
            _check_is_gguf(tree, named, "a model")
            return _pin_gguf(tree, text, named, gguf_files.roles(tree, tree.names), named=True)
        return _choose(tree, text, source, selection)


def adapter(cache: Cache, text: str, selection: Selection) -> Adapter:
    source = Source.parse(text)
    if _is_unseen(source):
        return Adapter(source=text, format="gguf", files=[], rank=0)
    with _opened(cache, source) as (tree, named):
        if named:
            _check_is_gguf(tree, named, "an adapter")
            return adapters.pin_gguf(tree, text, named)
        is_peft = adapters.CONFIG in tree.names
        if is_peft and not selection.gguf and not source.quant:
            return adapters.pin_peft(tree, text)
        roles = _gguf_roles(tree, others_too=not is_peft)
        offered = gguf_files.choices(having(roles, "adapter"))
        if name := gguf_files.choose(offered, source.quant):
            return adapters.pin_gguf(tree, text, name)
        if offered:
            raise _no_clear_choice(tree, source, "adapters", offered, [])
        if is_peft and source.quant:
            raise NotFound(f"{tree.label} has no GGUF adapter; remove :{source.quant}")
        if is_peft:
            return adapters.pin_peft(tree, text)
        _check_readable(tree, roles)
        raise BadInput(
            f"{tree.label} holds no adapter: it has no {adapters.CONFIG} and no GGUF adapter. "
            "A whole model goes in `source`"
        )


def _is_unseen(source: Source) -> bool:
    """Whether this is a shared file that only the nodes see. Refuses any other path that is not there."""
    if source.scheme == "hf":
        return False
    path = Path(source.location)
    if (first := parts_of(path.name)[0]) != path.name:
        raise BadInput(f"{path} is not the first part of its model; name {first}")
    try:
        path.stat()
    except OSError:
        if source.scheme == "shared" and _SURELY_A_FILE.fullmatch(path.name) and plain_name(path.name):
            return True
        if source.scheme == "shared":
            raise NotFound(
                f"the server cannot see {path} to choose a model in it; name a .gguf file"
            ) from None
        with explained(path):
            if not path.exists():
                raise NotFound(f"{path} does not exist on the server") from None
    return False


@contextmanager
def _opened(cache: Cache, source: Source) -> Iterator[tuple[Tree, str | None]]:
    """The source's files. If it names one file, they are that file and its neighbours, and its name is given too."""
    path = Path(source.location)
    if source.scheme == "hf":
        from llmgw.artifacts.hub import Hub, HubTree  # Here, so that other work does not wait for httpx.

        with Hub(source.location, source.revision) as hub:
            yield HubTree(hub, cache), None
    elif path.is_dir():
        with LocalTree.of_folder(str(path), path) as tree:
            yield tree, None
    elif plain_name(path.name):
        with LocalTree.around(path, parts_of(path.name)) as tree:
            yield tree, path.name
    else:
        raise BadInput(f"{path} is hidden or has an unprintable name; rename it")


def _check_is_gguf(tree: Tree, name: str, wanted: str) -> None:
    head = tree.read(name, 0, file_kinds.HEAD)
    kind, path = file_kinds.kind_of(head), Path(tree.label, name)
    if kind == "safetensors":
        raise BadInput(
            f"{path} holds only tensors, as safetensors; name the folder that has its settings too"
        )
    if kind != "gguf":
        otherwise = f"is not {wanted}; name a GGUF file, or a folder of GGUF or safetensors files"
        raise BadInput(f"{path} {file_kinds.mistake(head, otherwise)}")


def _gguf_roles(tree: Tree, *, others_too: bool) -> dict[str, Role]:
    """`others_too` looks for GGUF under other names. On the Hub that takes requests, so it is the last resort."""
    names = [name for name in tree.names if name.lower().endswith(".gguf")]
    if others_too and not (names and tree.remote):
        names += tree.of_kind("gguf", [name for name in tree.names if not name.lower().endswith(".gguf")])
    return gguf_files.roles(tree, names)


def _check_readable(tree: Tree, roles: dict[str, Role]) -> None:
    """Raises what is wrong with a file that was passed over."""
    for name in having(roles, "unreadable"):
        read_header(tree, name)


def _choose(tree: Tree, text: str, source: Source, selection: Selection) -> Weights:
    has_checkpoint = weights_checkpoint.is_offered(tree)
    if has_checkpoint and not selection.gguf and not source.quant:
        return weights_checkpoint.pin(tree, text, None, selection)
    roles = _gguf_roles(tree, others_too=not has_checkpoint)
    offered = gguf_files.choices(having(roles, "model"))
    if first := gguf_files.choose(offered, source.quant):
        return _pin_gguf(tree, text, first, roles, named=False)
    _check_readable(tree, roles)
    if has_checkpoint and (source.quant or "F16").upper() in OUTPUT_TYPES:
        return weights_checkpoint.pin(tree, text, source.quant, selection)
    if offered or has_checkpoint:
        raise _no_clear_choice(tree, source, "models", offered, list(OUTPUT_TYPES) if has_checkpoint else [])
    if adapters.CONFIG in tree.names or having(roles, "adapter"):
        raise BadInput(f"{tree.label} {gguf_model.IS_AN_ADAPTER}")
    if pickle := min(filter(_PICKLE.fullmatch, tree.names), default=None):
        raise Refused(
            f"{tree.label} has its weights only in pickles such as {pickle}, which run code when they are loaded; "
            "use a safetensors or GGUF build of the model"
        )
    raise BadInput(f"{tree.label} holds no model: none of its files is a GGUF model or safetensors")


def _no_clear_choice(
    tree: Tree, source: Source, what: str, offered: dict[str, str], more: list[str]
) -> Refused:
    if source.scheme != "hf":
        return BadInput(
            f"{tree.label} holds several {what}; name one of {', '.join([*offered.values()][:40])}"
        )
    labels = ", ".join(list(dict.fromkeys([*offered, *more]))[:40])
    if source.quant:
        return NotFound(f"{tree.label} has no {source.quant}; after the colon, write one of {labels}")
    return BadInput(f"{tree.label} holds several {what}; end the source with a colon and one of {labels}")


def _pin_gguf(tree: Tree, text: str, first: str, roles: dict[str, Role], *, named: bool) -> Weights:
    pinned, header = gguf_model.pin(tree, text, first)
    projector = gguf_projector.find(tree, roles, first, header, named=named)
    return pinned.model_copy(update={"projector": tree.describe(projector) if projector else None})


def refreshed(cache: Cache, old: Weights) -> Weights:
    """Adds what the last release's pin did not say, from the files in the cache. It needs no Hub."""
    paths = {file.name: cache.path(file.sha256) for file in old.files if file.sha256}
    with suppress(NotFound), LocalTree(old.source, paths) as tree:
        if old.format == "safetensors":
            return weights_checkpoint.with_settings(old, tree)
        pinned, _ = gguf_model.pin(tree, old.source, old.files[0].name)
        return pinned.model_copy(update={"files": old.files})
    return old
