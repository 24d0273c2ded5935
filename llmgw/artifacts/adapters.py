"""Pins a LoRA adapter, in PEFT's format or as GGUF, and reads what a base model must match."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from llmgw.artifacts.convert import lora
from llmgw.artifacts.convert.safetensors import ADAPTER as TENSORS
from llmgw.artifacts.convert.safetensors import read_header as read_safetensors
from llmgw.artifacts.gguf_header import read_header
from llmgw.artifacts.tree import Tree, quoted
from llmgw.proto.weights import Adapter
from llmgw.util.errors import BadInput, Refused

CONFIG = lora.CONFIG

_PEFT_MATRIX = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_GGUF_MATRIX = re.compile(r"(.+)\.weight\.lora_([ab])")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|blk|h|blocks)\.([0-9]{1,5})\.")
_NOT_TEXT = re.compile(r"vis(ion|ual)|audio|projector|mtp")
# In every architecture, these take the hidden state, and these give it back.
_READS_HIDDEN = ("q_proj", "qkv_proj", "gate_proj", "up_proj", "attn_q", "attn_qkv", "ffn_gate", "ffn_up")
_WRITES_HIDDEN = ("o_proj", "down_proj", "attn_output", "ffn_down")
_WRITES_KEYS = ("k_proj", "v_proj", "attn_k", "attn_v")
_WRITES_FEED_FORWARD = ("gate_proj", "up_proj", "ffn_gate", "ffn_up")
_FEATURES = (
    *("use_dora", "use_rslora", "use_qalora", "use_bdlora", "lora_bias", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "trainable_token_indices", "alora_invocation_tokens", "layer_replication"),
)
# The other ways to start training change the base model's own weights.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")


class _Pair(NamedTuple):
    """Gives the sizes of the two LoRA matrices that change one of the base model's."""

    module: str
    inputs: int
    rank: int
    outputs: int


def pin_peft(tree: Tree, source: str) -> Adapter:
    config = tree.json(CONFIG)
    if (method := config.get("peft_type", "LORA")) != "LORA":
        raise Refused(f"{tree.label} is an adapter of the type {quoted(method)}, and engines load only LORA")
    if TENSORS not in tree.names:
        raise Refused(
            f"{tree.label} has no {TENSORS}, and llmgw takes no pickles such as adapter_model.bin; "
            "save the adapter again with save_pretrained(safe_serialization=True)"
        )
    if missing := [key for key in ("r", "lora_alpha", "target_modules") if not config.get(key)]:
        raise BadInput(f"{CONFIG} in {tree.label} lacks {missing[0]}; save the adapter again with PEFT")
    if type(config["r"]) is not int or config["r"] < 1 or not isinstance(config["lora_alpha"], int | float):
        raise BadInput(f"{CONFIG} in {tree.label} needs numbers for r and lora_alpha")
    tree.check_public(CONFIG)
    tensors = read_safetensors(tree, TENSORS)
    pairs = _pairs({name: tensor.shape for name, tensor in tensors.items()}, _PEFT_MATRIX, tree.label)
    features = _features(config)
    return Adapter(
        source=source,
        format="safetensors",
        files=[tree.describe(CONFIG), tree.describe(TENSORS)],
        rank=max(config["r"], *(pair.rank for pair in pairs)),
        hidden_size=_hidden_size(pairs),
        key_size=_output_size(pairs, _WRITES_KEYS),
        feed_forward=_output_size(pairs, _WRITES_FEED_FORWARD),
        layers=max(_layers(pairs), default=-1) + 1,
        every_layer=_on_every_layer(config, pairs),
        features=features,
        convertible=lora.takes(tensors) and set(features) <= {"use_rslora", "target_modules_pattern"},
    )


def pin_gguf(tree: Tree, source: str, name: str) -> Adapter:
    header = read_header(tree, name)
    if header.fields.get("general.type") != "adapter":
        raise BadInput(f"{name} in {tree.label} is not an adapter; a whole model goes in `source`")
    if (method := header.fields.get("adapter.type")) != "lora":
        raise Refused(f"{name} in {tree.label} is an adapter of the type {quoted(method)}, and not LoRA")
    pairs = _pairs(header.shapes, _GGUF_MATRIX, tree.label)
    return Adapter(
        source=source,
        format="gguf",
        files=[tree.describe(name)],
        rank=max(pair.rank for pair in pairs),
        architecture=re.sub(r"[^\w.-]", "?", str(header.fields.get("general.architecture")))[:80],
        hidden_size=_hidden_size(pairs),
        key_size=_output_size(pairs, _WRITES_KEYS),
        feed_forward=_output_size(pairs, _WRITES_FEED_FORWARD),
        layers=max(_layers(pairs), default=-1) + 1,
    )


def _pairs(shapes: dict[str, tuple[int, ...]], matrix: re.Pattern[str], label: str) -> list[_Pair]:
    halves: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        if match := matrix.fullmatch(name):
            halves.setdefault(match[1], {})[match[2].upper()] = shape
    if not halves:
        raise BadInput(f"{label} has no LoRA tensors")
    pairs = []
    for module, half in halves.items():
        a, b = half.get("A", ()), half.get("B", ())
        if min(len(a), len(b)) < 2:
            raise BadInput(f"{label} lacks one of the two LoRA matrices of {quoted(module)}")
        pairs.append(_Pair(module, inputs=a[-1], rank=_rank(module, a, b), outputs=b[-2]))
    return pairs


def _rank(module: str, a: tuple[int, ...], b: tuple[int, ...]) -> int:
    # PEFT stacks the matrices of all experts into one, whose width is then no rank.
    return 0 if module.endswith(("experts", "experts.base_layer")) else min(a[-2], b[-1])


def _of_text(pairs: Iterable[_Pair]) -> list[_Pair]:
    """A vision tower or a draft layer has sizes of its own."""
    return [pair for pair in pairs if not _NOT_TEXT.search(pair.module)]


def _layers(pairs: Iterable[_Pair]) -> set[int]:
    return {int(match[1]) for pair in _of_text(pairs) if (match := _LAYER.search(pair.module))}


def _hidden_size(pairs: list[_Pair]) -> int:
    """Gives 0 unless the tensors agree."""
    sizes = set()
    for pair in _of_text(pairs):
        kind = pair.module.rpartition(".")[2]
        if kind in _READS_HIDDEN:
            sizes.add(pair.inputs)
        elif kind in _WRITES_HIDDEN:
            sizes.add(pair.outputs)
    return sizes.pop() if len(sizes) == 1 else 0


def _output_size(pairs: list[_Pair], kinds: tuple[str, ...]) -> int:
    sizes = {pair.outputs for pair in _of_text(pairs) if pair.module.rpartition(".")[2] in kinds}
    return sizes.pop() if len(sizes) == 1 else 0


def _on_every_layer(config: dict[str, Any], pairs: list[_Pair]) -> bool:
    """Whether training was told to leave out no layer, so that the adapter has as many as its base."""
    targets = config["target_modules"]
    if config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return False
    if not isinstance(targets, list) or any(re.search("[0-9]", str(target)) for target in targets):
        return False
    layers = _layers(pair for pair in pairs if pair.module.endswith(".q_proj"))
    return len(layers) > 1 and layers == set(range(len(layers)))


def _features(config: dict[str, Any]) -> list[str]:
    """The settings that go beyond plain LoRA, by PEFT's names for them."""
    features = [name for name in _FEATURES if config.get(name)]
    if config.get("bias", "none") != "none":
        features.append("bias")
    if str(config.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
        features.append("init_lora_weights")
    if isinstance(config["target_modules"], str) and config["target_modules"] != "all-linear":
        features.append("target_modules_pattern")
    return features
