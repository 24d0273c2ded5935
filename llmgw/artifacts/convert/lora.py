"""Converts a PEFT adapter of a Llama model to the GGUF adapter that llama.cpp loads."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llmgw.artifacts.convert.conversion import as_float32, rotary_order
from llmgw.artifacts.convert.safetensors import ADAPTER, WIDTHS, StoredTensor, read_header
from llmgw.artifacts.tree import Tree
from llmgw.util.errors import Refused

CONFIG = "adapter_config.json"

_MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_TENSOR = re.compile(
    rf"base_model\.model\.model\.layers\.([0-9]+)\.({'|'.join(map(re.escape, _MODULES))})\.lora_([AB])\.weight"
)


def takes(tensors: dict[str, StoredTensor]) -> bool:
    """Whether these are all matrices of a Llama model's layers, which is what the tests check."""
    return all(
        _TENSOR.fullmatch(name) and stored.dtype in WIDTHS and len(stored.shape) == 2
        for name, stored in tensors.items()
    )


def _alpha(config: dict[str, Any]) -> float:
    """llama.cpp scales by alpha / rank, where rank-stabilised LoRA scales by alpha / sqrt(rank)."""
    if config.get("use_rslora"):
        return float(config["lora_alpha"] * math.sqrt(config["r"]))
    return float(config["lora_alpha"])


class AdapterConversion:
    """Converts one PEFT adapter to a GGUF file.

    It writes F32, since an adapter is small and its values can be too small for F16.
    """

    def __init__(self, tree: Tree, head_size: int) -> None:
        self._tree, self._head_size = tree, head_size
        self._tensors = read_header(tree, ADAPTER)
        if not takes(self._tensors):
            raise Refused(f"cannot convert {tree.label}: it changes more than the layers of a Llama model")
        self.size = sum(4 * math.prod(stored.shape) for stored in self._tensors.values())

    def write(self, path: Path, wrote: Callable[[int], None]) -> None:
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, _alpha(self._tree.json(CONFIG)))
        names = {name: _gguf_name(name) for name in self._tensors}
        for name, stored in self._tensors.items():
            writer.add_tensor_info(names[name], stored.shape, np.dtype("<f4"), 4 * math.prod(stored.shape))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, stored in self._tensors.items():
                raw = self._tree.read(stored.file, stored.start, stored.size)
                values = as_float32(raw, stored.dtype).reshape(stored.shape)
                if names[name].endswith(("attn_q.weight.lora_b", "attn_k.weight.lora_b")):
                    values = rotary_order(values, self._head_size)
                writer.write_tensor_data(values)
                wrote(values.nbytes)
        finally:
            writer.close()


def _gguf_name(name: str) -> str:
    match = _TENSOR.fullmatch(name)
    assert match is not None
    layer, module, half = match.groups()
    return f"blk.{layer}.{_MODULES[module]}.weight.lora_{half.lower()}"
