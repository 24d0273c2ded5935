"""Sorts a tree's GGUF files into models, projectors and adapters by their headers, and chooses among them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from llmgw.artifacts.gguf_header import read_first_fields
from llmgw.artifacts.layout import SPLIT, parts_of
from llmgw.artifacts.tree import Tree
from llmgw.util.errors import Refused

Role = Literal["model", "projector", "adapter", "other", "unreadable"]

_DEFAULTS = ("Q4_K_M", "Q5_K_M", "Q8_0", "Q4_0", "F16", "BF16")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?16|FP?32|MXFP4)(?![A-Z0-9])")
_MAX_FAMILIES = 16
"""Of a repository with more, only the files that get chosen are read."""


def _stem(name: str) -> str:
    if match := SPLIT.fullmatch(name):
        return match[1]
    return name[: -len(".gguf")] if name.lower().endswith(".gguf") else name


def quant_of(name: str) -> str | None:
    found = _QUANT.findall(_stem(name).upper())
    return str(found[-1]) if found else None


def family_of(name: str) -> str:
    """What the names of one model's quantisations have in common."""
    words = re.split(r"[-_. ]+", _QUANT.sub("", _stem(name).rpartition("/")[2].upper()))
    return "-".join(filter(None, words))


def role_of(fields: dict[str, object], tensors: int) -> Role:
    kind, architecture = fields.get("general.type", "model"), fields.get("general.architecture")
    if architecture == "clip":
        return "projector"
    if kind == "adapter":
        return "adapter"
    # What is left has no weights of a model: an importance matrix, a control vector or a vocabulary.
    return "model" if kind == "model" and architecture != "controlvector" and tensors else "other"


def _read_role(tree: Tree, first: str) -> Role:
    if SPLIT.fullmatch(first) and first not in tree.names:
        return "model"  # Choosing it then says which part is missing.
    try:
        fields, tensors = read_first_fields(tree, first)
    except Refused:
        return "unreadable"
    # The first part of a split model may hold only its header.
    return role_of(fields, tensors + len(parts_of(first)) - 1)


def roles(tree: Tree, names: Iterable[str]) -> dict[str, Role]:
    """The role of each file, or of each split file's first part."""
    firsts = sorted({parts_of(name)[0] for name in names})
    if not tree.remote:
        return {first: _read_role(tree, first) for first in firsts}
    families = defaultdict(list)
    for first in firsts:
        families[family_of(first)].append(first)
    if len(families) > _MAX_FAMILIES:
        return {first: "projector" if "mmproj" in first.lower() else "model" for first in firsts}
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda family: _family_roles(tree, family), families.values())
        return {first: role for each in found for first, role in each.items()}


def _family_roles(tree: Tree, family: list[str]) -> dict[str, Role]:
    """Each read is a request. If the smallest file is a model, so are its larger quantisations."""
    smallest = min(family, key=lambda first: sum(tree.size(p) for p in parts_of(first) if p in tree.names))
    role = _read_role(tree, smallest)
    if role == "model":
        return dict.fromkeys(family, role)
    return {first: role if first == smallest else _read_role(tree, first) for first in family}


def having(found: dict[str, Role], role: Role) -> list[str]:
    return [name for name in found if found[name] == role]


def choices(firsts: Iterable[str]) -> dict[str, str]:
    """Each of the files, under what to write after the colon: its quantisation, if that is its own."""
    quants = {first: quant_of(first) for first in sorted(firsts)}
    counts = Counter(quants.values())
    return {
        quant if quant and counts[quant] == 1 else re.sub(r"[^\w.-]", "-", _stem(first), flags=re.A): first
        for first, quant in quants.items()
    }


def choose(offered: dict[str, str], wanted: str | None) -> str | None:
    if wanted is None:
        if len(offered) == 1:
            return next(iter(offered.values()))
        return next((offered[quant] for quant in _DEFAULTS if quant in offered), None)
    for label, first in offered.items():
        if wanted.upper() in (label.upper(), first.upper(), _stem(first).upper()):
            return first
    return None
