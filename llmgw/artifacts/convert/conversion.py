"""Plans a conversion from headers and settings alone, and carries it out a few rows at a time."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from llmgw.artifacts.convert import bert, llama
from llmgw.artifacts.convert.recipe import UnsupportedSetting, WantedTensor, require
from llmgw.artifacts.convert.safetensors import WIDTHS, StoredTensor, find_tensors
from llmgw.artifacts.tree import Tree, quoted
from llmgw.util.errors import BadInput, Refused

OUTPUT_TYPES = {
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "F32": gguf.LlamaFileType.ALL_F32,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
FAMILIES = {"llama": llama.describe, "bert": bert.describe}
_VALUES_AT_ONCE = 2**20


class _Step(NamedTuple):
    """Says how one stored tensor is written to the GGUF file."""

    stored: StoredTensor
    wanted: WantedTensor
    kind: Type


class Conversion:
    """Converts one safetensors model to a GGUF file.

    Making one refuses all that can be known without the weights, so `apply` and the converter agree.
    """

    def __init__(self, tree: Tree, output_type: str) -> None:
        self._tree = tree
        self._steps: list[_Step] = []
        self.size = 0
        """Of the tensors, once converted."""
        try:
            self._plan(output_type)
        except UnsupportedSetting as error:
            raise Refused(f"cannot convert {tree.label}: {error}; use a GGUF build of the model") from None
        except Refused as error:
            if tree.label.removeprefix("hf:") in str(error):
                raise
            raise type(error)(f"cannot convert {tree.label}: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError):
            # The files are a stranger's JSON, in which any value can be missing or of any type.
            raise BadInput(
                f"cannot convert {tree.label}: its settings or tokenizer are not laid out as Transformers "
                "saves them"
            ) from None

    def _plan(self, output_type: str) -> None:
        config = self._tree.json("config.json")
        if (family := config.get("model_type")) not in FAMILIES:
            raise UnsupportedSetting("the architecture", family, " and ".join(FAMILIES))
        require(config, "quantization_config")
        self._writer = writer = gguf.GGUFWriter(None, family)
        self.recipe = FAMILIES[family](writer, self._tree, config)
        shape = self.recipe.shape
        writer.add_file_type(OUTPUT_TYPES[output_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_block_count(shape.layers)
        writer.add_context_length(shape.max_context)
        writer.add_embedding_length(shape.hidden_size)
        writer.add_vocab_size(shape.vocabulary)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)

        found = find_tensors(self._tree)
        for name, values in self.recipe.computed.items():
            self._declare(name, (len(values),), Type.F32)
        for name, wanted in self.recipe.tensors.items():
            if (stored := found.pop(name, None)) is None:
                raise BadInput(f"the tensor {name} is missing")
            if stored.dtype not in WIDTHS:
                raise UnsupportedSetting("the tensor type", stored.dtype, ", ".join(WIDTHS))
            if stored.shape != wanted.shape:
                raise BadInput(
                    f"{name} has the shape {quoted(stored.shape)}, not config.json's {wanted.shape}"
                )
            kind = Type.F32 if wanted.exact or len(wanted.shape) == 1 else Type[output_type]
            if wanted.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                kind = Type.F16  # Its rows are no whole number of blocks.
            self._declare(wanted.name, wanted.shape, kind)
            self._steps.append(_Step(stored, wanted, kind))
        if extra := [name for name in found if not re.fullmatch(self.recipe.unused, name)]:
            raise UnsupportedSetting("the tensor", extra[0], f"those of a plain {family} model")

    def _declare(self, name: str, shape: tuple[int, ...], kind: Type) -> None:
        per_block, block_size = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // per_block * block_size
        self._writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
        self.size += size

    def write(self, path: Path, wrote: Callable[[int], None]) -> None:
        writer = self._writer
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            assert writer.fout is not None
            file = writer.fout[0]
            # The writer's own method takes a tensor whole, and one can be gigabytes.
            tensors = [[np.array(values, "<f4").tobytes()] for values in self.recipe.computed.values()]
            for pieces in (*tensors, *map(self._converted, self._steps)):
                writer.write_padding(file, file.tell())
                for piece in pieces:
                    wrote(file.write(piece))
            writer.write_padding(file, file.tell())
        finally:
            writer.close()

    def _converted(self, step: _Step) -> Iterator[bytes]:
        stored, wanted, kind = step
        columns, group = stored.shape[-1], wanted.rotary_size or 1
        rows, row_size = math.prod(stored.shape[:-1]), columns * WIDTHS[stored.dtype]
        at_once = max(_VALUES_AT_ONCE // (columns * group), 1) * group
        for row in range(0, rows, at_once):
            size = min(at_once, rows - row) * row_size
            raw = self._tree.read(stored.file, stored.start + row * row_size, size)
            if len(raw) != size:
                raise Refused(f"{stored.file} in {self._tree.label} changed while it was being converted")
            values = as_float32(raw, stored.dtype).reshape(-1, columns)
            if wanted.rotary_size:
                values = rotary_order(values, group)
            try:
                with np.errstate(over="raise"):
                    converted = gguf.quantize(values, kind)
            except FloatingPointError:
                raise Refused(
                    f"{wanted.name} of {self._tree.label} has values too large for {kind.name}; "
                    "end an hf: source with :BF16, or use a GGUF build of the model"
                ) from None
            yield converted.tobytes()


def rotary_order(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    columns = rows.shape[-1]
    return rows.reshape(-1, 2, head_size // 2, columns).swapaxes(1, 2).reshape(-1, columns)


def as_float32(raw: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "BF16":  # The upper half of a float32.
        return np.asarray(np.frombuffer(raw, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(raw, "<f2" if dtype == "F16" else "<f4").astype("<f4", copy=False)
