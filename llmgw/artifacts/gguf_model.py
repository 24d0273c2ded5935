"""Chooses one GGUF model among a tree's files, and checks that it is whole."""

import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import gguf

from llmgw.artifacts import chat_template
from llmgw.artifacts.gguf_header import Header, read_header
from llmgw.artifacts.layout import SPLIT, parts_of
from llmgw.artifacts.tree import Tree, quoted
from llmgw.proto.errors import BadInput, Refused
from llmgw.proto.weights import Shape, Task

_DEFAULTS = ("Q4_K_M", "Q5_K_M", "Q8_0", "Q4_0", "F16", "BF16")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?16|FP?32|MXFP4)(?![A-Z0-9])")
_NO_MODEL = re.compile(r"mmproj|(^|[/._-])imatrix(\.dat)?\.gguf$", re.IGNORECASE)


def _stem(name: str) -> str:
    match = SPLIT.fullmatch(name)
    return match[1] if match else name[: -len(".gguf")]


def _quant(name: str) -> str | None:
    found = _QUANT.findall(_stem(name).upper())
    return str(found[-1]) if found else None


def choices(names: Iterable[str]) -> dict[str, str]:
    """Each model's first file, under what to write after the colon: its quantisation, if that is its own."""
    firsts = {parts_of(n)[0] for n in names if n.lower().endswith(".gguf") and not _NO_MODEL.search(n)}
    quants = {first: _quant(first) for first in sorted(firsts)}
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


def examine(tree: Tree, first: str) -> tuple[list[str], Task, Shape, str | None]:
    """The model's files, what it does, its shape and its chat template."""
    parts = parts_of(first)
    if missing := [part for part in parts if part not in tree.names]:
        raise BadInput(f"{tree.label} lacks {missing[0]} ({len(missing)} of {len(parts)} parts are missing)")
    with ThreadPoolExecutor(4) as pool:
        headers = list(pool.map(lambda part: read_header(tree, part), parts))
    fields = headers[0].fields
    for index, (part, header) in enumerate(zip(parts, headers, strict=True)):
        number, count = header.fields.get("split.no", 0), header.fields.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise BadInput(
                f"{part} in {tree.label} is not the part that its name says; "
                "a split model needs all its parts, named like NAME-00001-of-00003.gguf"
            )
    tensors = sum(header.tensors for header in headers)
    if fields.get("split.tensors.count", tensors) != tensors:
        raise BadInput(f"the parts of {first} in {tree.label} come from different splits")
    architecture = fields.get("general.architecture")
    if fields.get("general.type", "model") != "model" or architecture == "clip" or not tensors:
        raise Refused(f"{first} in {tree.label} is a projector, an adapter or a vocabulary, and not a model")
    if architecture not in gguf.MODEL_ARCH_NAMES.values():
        raise Refused(f"{tree.label} has the architecture {quoted(architecture)}, which llama.cpp lacks")
    pooling = fields.get(f"{architecture}.pooling_type")
    shape = _shape(headers[0], str(architecture), tree.label)
    # Older files of rerankers name no pooling, and show only by their scoring head.
    if pooling == gguf.PoolingType.RANK or (not pooling and any(header.scores for header in headers)):
        return parts, "rerank", shape, None
    embeds = pooling or fields.get(f"{architecture}.attention.causal") is False
    return parts, "embed" if embeds else "generate", shape, chat_template.of_gguf(fields)


def _shape(header: Header, architecture: str, label: str) -> Shape:
    def figure(key: str, default: int | None = None) -> int:
        value = header.fields.get(f"{architecture}.{key}", default)
        if isinstance(value, list):  # One for each layer; the largest never underestimates memory.
            value = max(value, default=None)
        if not isinstance(value, int) or value < 0:
            raise BadInput(f"{label} has no valid {architecture}.{key} in its header")
        return value

    hidden, heads = figure("embedding_length"), figure("attention.head_count", 0)
    tokens = header.fields.get("tokenizer.ggml.tokens")
    layers, head = figure("block_count"), figure("attention.key_length", hidden // heads if heads else 0)
    value, state = figure("attention.value_length", head), figure("ssm.state_size", 0)
    each = header.fields.get(f"{architecture}.attention.head_count_kv")
    without_kv = min(each.count(0), layers) if isinstance(each, list) else 0 if heads else layers
    if not without_kv and (interval := figure("full_attention_interval", 0)):
        without_kv = layers - layers // interval
    inner = figure("ssm.inner_size", 0) or heads * figure("kda.head_dim", 0)
    state = state or figure("kda.head_dim", 0)
    recurrent = (
        inner * state
        + max(figure("ssm.conv_kernel", 0) - 1, 0) * (inner + 2 * figure("ssm.group_count", 0) * state)
        + hidden * (figure("wkv.head_size", 0) + figure("token_shift_count", 0))
        + hidden * figure("shortconv.l_cache", 0)
    )
    # A file made before llama.cpp had MLA lacks this key, and is run with whole keys and values.
    latent = figure("attention.key_length_mla", 0) and head + figure("attention.indexer.key_length", 0)
    return Shape(
        architecture=architecture,
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        kv_heads=figure("attention.head_count_kv", heads),
        head_size=head,
        vocabulary=figure("vocab_size", tokens if isinstance(tokens, int) else 0),
        max_context=figure("context_length"),
        value_size=value if value != head else 0,
        latent_size=latent,
        layers_without_kv=without_kv,
        # Which layers slide is mostly in llama.cpp's code and not in the header, so none is counted on.
        window=figure("attention.sliding_window", 0),
        state_size=4 * recurrent * (without_kv or layers),
        feed_forward=figure("feed_forward_length", 0),
        expert_width=figure("expert_feed_forward_length", 0),
        experts_used=figure("expert_used_count", 0),
        causal=header.fields.get(f"{architecture}.attention.causal") is not False,
    )
