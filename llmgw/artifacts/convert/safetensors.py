"""Finds the tensors in safetensors files."""

import json
import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pydantic import BaseModel, NonNegativeInt, TypeAdapter

from llmgw.artifacts import file_kinds, mistral
from llmgw.artifacts.tree import SMALL_LIMIT, Tree, quoted
from llmgw.util.errors import BadInput

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"
_SHARD = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5})(\.[^.]+)?")
WIDTHS = {"F32": 4, "F16": 2, "BF16": 2}


class StoredTensor(NamedTuple):
    """Says where a tensor lies in a safetensors file."""

    file: str
    start: int
    dtype: str
    shape: tuple[int, ...]
    size: int


class _Entry(BaseModel):
    """One tensor as a safetensors header lists it."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def tensor_files(tree: Tree, *, mistral_format: bool = False) -> list[str]:
    """The files that hold the model: those that Transformers would load, or else all that hold tensors."""
    if SINGLE in tree.names and not mistral_format:
        return [SINGLE]
    if (index := mistral.INDEX if mistral_format else INDEX) in tree.names:
        return _listed(tree, index)
    beside = [name for name in tree.names if "/" not in name and not name.startswith("adapter_model.")]
    if mistral.has_tensors(tree):
        files = [name for name in beside if bool(mistral.TENSORS.fullmatch(name)) == mistral_format]
        return sorted(name for name in files if name.endswith(".safetensors"))
    if "config.json" not in tree.names:
        return []
    named = sorted(name for name in beside if name.endswith(".safetensors"))
    named = list(filter(_SHARD.fullmatch, named)) or named
    if named or (tree.remote and any(name.endswith(".gguf") for name in tree.names)):
        return named
    return tree.of_kind("safetensors", [name for name in beside if not name.endswith((".json", ".md"))])


def _listed(tree: Tree, index: str) -> list[str]:
    homes = tree.json(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise BadInput(f"{index} lists no tensors")
    files = sorted(set(map(str, homes.values())))
    if other := [file for file in files if not file.endswith(".safetensors")]:
        raise BadInput(f"{index} lists {quoted(other[0])}, which is not a safetensors file")
    return files


def find_tensors(tree: Tree) -> dict[str, StoredTensor]:
    return read_tensors(tree, tensor_files(tree))


def _check_all_there(tree: Tree, files: list[str]) -> None:
    if missing := [file for file in files if file not in tree.names]:
        raise BadInput(f"the index of {tree.label} lists {quoted(missing[0])}, which is missing")
    if INDEX in tree.names or mistral.INDEX in tree.names:
        return
    # With no index, only their names tell how many there should be.
    shards = [match for file in files if (match := _SHARD.fullmatch(file))]
    for (stem, total), count in Counter((shard[1], int(shard[3])) for shard in shards).items():
        if count < total:
            raise BadInput(
                f"{tree.label} has only {count} of the {total} shards of {stem}; copy the others too"
            )


def read_tensors(tree: Tree, files: list[str]) -> dict[str, StoredTensor]:
    _check_all_there(tree, files)
    tensors: dict[str, StoredTensor] = {}
    with ThreadPoolExecutor(8) as pool:
        for found in pool.map(lambda file: read_header(tree, file), files):
            if twice := tensors.keys() & found.keys():
                raise BadInput(
                    f"the tensor {quoted(min(twice))} is in two files of {tree.label}; keep one model there"
                )
            tensors |= found
    return tensors


def read_header(tree: Tree, file: str) -> dict[str, StoredTensor]:
    head = tree.read(file, 0, 2**17)
    base = 8 + int.from_bytes(head[:8], "little")
    if base > SMALL_LIMIT or head[8:9] != b"{":
        raise BadInput(f"{file} {file_kinds.mistake(head, 'is not a safetensors file')}")
    head += tree.read(file, len(head), base - len(head))
    try:
        listed = json.loads(head[8:base])
        listed.pop("__metadata__", None)
        entries = TypeAdapter(dict[str, _Entry]).validate_python(listed)
    except (ValueError, RecursionError):
        raise BadInput(f"{file} has a damaged header; copy or download it again") from None
    found = {}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        width = WIDTHS.get(entry.dtype)
        if end < start or (width and end - start != math.prod(entry.shape) * width):
            raise BadInput(f"{file} has a damaged header; copy or download it again")
        if base + end > tree.size(file):
            raise BadInput(f"{file} is cut short; copy or download it again")
        found[name] = StoredTensor(file, base + start, entry.dtype, entry.shape, end - start)
    return found
