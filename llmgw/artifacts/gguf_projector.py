"""Finds the projector that lets a GGUF model see or hear."""

import re
from pathlib import PurePosixPath

from llmgw.artifacts.gguf_files import Role, family_of, having, quant_of
from llmgw.artifacts.gguf_header import Header, read_header
from llmgw.artifacts.tree import Tree
from llmgw.util.errors import BadInput

_BEST_FIRST = ("F16", "BF16", "Q8_0", "F32")
_GENERIC = {"MMPROJ", "PROJECTOR", "VISION", "MODEL", "GGML"}
"""Words in a file's name that say nothing about which model it is for."""


def find(tree: Tree, roles: dict[str, Role], first: str, model: Header, *, named: bool) -> str | None:
    """`named` says that the source is one file, so its neighbours may have nothing to do with it.

    Another model's projector stops llama.cpp from starting or, if it has the right width, makes the model see noise.
    """
    only_model = len({family_of(name) for name in having(roles, "model")}) == 1
    own_words = _words(first)

    def preference(name: str) -> tuple[bool, bool, int, str]:
        quant = quant_of(name)
        precision = _BEST_FIRST.index(quant) if quant in _BEST_FIRST else len(_BEST_FIRST)
        elsewhere = PurePosixPath(name).parent != PurePosixPath(first).parent
        return _words(name) != own_words, elsewhere, precision, name

    for name in sorted(having(roles, "projector"), key=preference):
        try:
            projector = read_header(tree, name)
        except BadInput:
            if named and _words(name) != own_words:
                continue
            raise
        if not _fits(projector, model):
            continue
        # A repository's unnamed projector is for all its models, which may include a draft model.
        if not named and (only_model or (tree.remote and not _words(name))):
            return name
        if own_words and _words(name) == own_words:
            return name
        if _title(model) and _title(projector) == _title(model):
            return name
    return None


def _words(name: str) -> list[str]:
    return [word for word in family_of(name).split("-") if word and word not in _GENERIC]


def _title(header: Header) -> str:
    """Converters name a model and its projector alike, after the checkpoint that both came from."""
    title = re.sub(r"[^A-Z0-9]", "", str(header.fields.get("general.name", "")).upper())
    return "" if title in _GENERIC else title


def _fits(projector: Header, model: Header) -> bool:
    """Whether it gives vectors of the model's width."""
    width = model.fields.get(f"{model.fields['general.architecture']}.embedding_length")
    declared = [projector.fields.get(f"clip.{sense}.projection_dim") for sense in ("vision", "audio")]
    # Older files have no type, and declare the width of the encoder's own output.
    if projector.fields.get("general.type") == "mmproj" and any(declared):
        return width in declared
    return any(width in shape for name, shape in projector.shapes.items() if ".blk." not in name)
