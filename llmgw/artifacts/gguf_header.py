"""Reads a GGUF file's header. The `gguf` package needs the whole file; this needs only its first bytes."""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmgw.artifacts import file_kinds
from llmgw.artifacts.tree import Tree
from llmgw.util.errors import BadInput

_HEADER_LIMIT = 256 * 2**20
_FIRST_FIELDS = 2**14
"""Bytes. Writers put the fields that say what a file is before all others."""
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True)
class Header:
    """The fields and the tensors' shapes of one GGUF file."""

    fields: dict[str, Any]
    """An array of strings, or a long one, is given as its length."""
    shapes: dict[str, tuple[int, ...]]
    """Of each tensor, with the rows first, as numpy has them."""

    @property
    def tensors(self) -> int:
        return len(self.shapes)

    @property
    def scores(self) -> bool:
        """Whether it has a classifier's tensors."""
        return "cls.weight" in self.shapes or "cls.output.weight" in self.shapes


class _Reader:
    """Decodes the values of a GGUF header in order, and reads only as much of the file as they take."""

    def __init__(self, tree: Tree, name: str, only: bytes | None = None) -> None:
        """With `only`, it reads those bytes and no more of the file."""
        self._tree, self._name = tree, name
        self._held, self._reads_on = bytearray(only or b""), only is None
        self.position = 0

    def bad(self, why: str) -> BadInput:
        return BadInput(f"{self._name} in {self._tree.label} {why}")

    def take(self, count: int) -> bytearray:
        end = self.position + count
        if end > _HEADER_LIMIT:
            raise self.bad("has a damaged header")
        if end > len(self._held):
            # Doubling keeps a remote header of many megabytes to a few requests.
            more = max(end - len(self._held), len(self._held), 2**20)
            if self._reads_on:
                self._held += self._tree.read(self._name, len(self._held), more)
            if end > len(self._held):
                raise self.bad("is cut short; copy or download it again")
        self.position = end
        return self._held[end - count : end]

    def counts(self) -> tuple[int, int]:
        """Reads the start of the file, and gives the numbers of its tensors and of its fields."""
        if self._reads_on:
            self._held += self._tree.read(self._name, 0, 2**20)
        if not self._held.startswith(b"GGUF"):
            raise self.bad(file_kinds.mistake(bytes(self._held[: file_kinds.HEAD]), "is not a GGUF file"))
        self.take(4)
        if self.number("I") not in (2, 3):
            raise self.bad("is not little-endian GGUF of version 2 or 3")
        tensors, fields = self.number("Q"), self.number("Q")
        if max(tensors, fields) > 2**18:
            raise self.bad("has a damaged header")
        return tensors, fields

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, whole: bool = False) -> Any:
        """Without `whole`, an array of strings, or a long one, is given as its length."""
        kind = self.number("I")
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        inner, count = self.number("I"), self.number("Q")
        if kind == _ARRAY and inner in _NUMBERS:
            packed = self.take(count * struct.calcsize("<" + _NUMBERS[inner]))
            if count > 1024 and not whole:
                return count
            return list(struct.unpack(f"<{count}{_NUMBERS[inner]}", packed))
        if kind != _ARRAY or inner != _STRING or count > 2**22:
            raise self.bad("has a damaged header")
        if whole:
            return [self.string() for _ in range(count)]
        for _ in range(count):
            self.take(self.number("Q"))
        return count


def read_first_fields(tree: Tree, name: str) -> tuple[dict[str, Any], int]:
    """The fields that one small read reaches, and the number of tensors."""
    reader = _Reader(tree, name, tree.peek(name, _FIRST_FIELDS))
    tensors, count = reader.counts()
    fields = {}
    with suppress(BadInput):
        for _ in range(count):
            key = reader.string()
            fields[key] = reader.value()
    return fields, tensors


def read_vocabulary(tree: Tree, name: str, kind: str) -> dict[str, Any] | None:
    """The fields with their arrays whole, or None if the file's tokenizer is of another kind."""
    reader, fields = _Reader(tree, name), {}
    for _ in range(reader.counts()[1]):
        key = reader.string()
        fields[key] = reader.value(whole=True)
        if key == "tokenizer.ggml.model" and fields[key] != kind:
            break
    return fields if fields.get("tokenizer.ggml.model") == kind else None


def read_header(tree: Tree, name: str) -> Header:
    """Also checks that the file is long enough for its tensors."""
    import gguf  # Here, so that a runner does not hold numpy in memory.

    blocks = {kind.value: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    reader = _Reader(tree, name)
    tensors, count = reader.counts()
    fields = {reader.string(): reader.value() for _ in range(count)}
    end, shapes = 0, {}
    for _ in range(tensors):
        tensor = reader.string()
        if (dimensions := reader.number("I")) > 4:
            raise reader.bad("has a damaged header")
        shapes[tensor] = tuple(reversed([reader.number("Q") for _ in range(dimensions)]))
        elements = math.prod(shapes[tensor])
        # A type newer than the `gguf` package is left for the engine to judge.
        per_block, block_size = blocks.get(reader.number("I"), (1, 0))
        end = max(end, reader.number("Q") + elements // per_block * block_size)
    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise reader.bad("has a damaged header")
    if tensors and reader.position + -reader.position % alignment + end > tree.size(name):
        raise reader.bad("is cut short; copy or download it again")
    return Header(fields, shapes)
