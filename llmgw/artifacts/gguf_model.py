"""Pins one GGUF model, after checking that it is whole."""

import re
from concurrent.futures import ThreadPoolExecutor

import gguf

from llmgw.artifacts import chat_template
from llmgw.artifacts.gguf_files import role_of
from llmgw.artifacts.gguf_header import Header, read_header
from llmgw.artifacts.gguf_shape import shape_of
from llmgw.artifacts.layout import parts_of
from llmgw.artifacts.tree import Tree, quoted
from llmgw.proto.weights import Task, Weights
from llmgw.util.errors import BadInput, Refused

IS_AN_ADAPTER = "is a LoRA adapter; list it under `adapters`, and give its base model as `source`"
_NOT_A_MODEL = {
    "adapter": IS_AN_ADAPTER,
    "projector": "is a projector; name its model or their folder, and llmgw takes both",
    "other": "is a vocabulary, an importance matrix or a control vector, and not a model",
}


def pin(tree: Tree, source: str, first: str) -> tuple[Weights, Header]:
    """Also gives the first part's header."""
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
    if (role := role_of(fields, tensors)) != "model":
        raise Refused(f"{first} in {tree.label} {_NOT_A_MODEL[role]}")
    if not isinstance(architecture, str) or not re.fullmatch(r"[\w.-]{1,80}", architecture, re.ASCII):
        raise BadInput(f"{tree.label} has the architecture {quoted(architecture)}, which is no name")
    shape = shape_of(headers[0], architecture, tree.label)
    pooling = fields.get(f"{architecture}.pooling_type")
    task: Task = "embed" if pooling or not shape.causal else "generate"
    # Older files of rerankers name no pooling, and show only by their scoring head.
    if pooling == gguf.PoolingType.RANK or (not pooling and any(header.scores for header in headers)):
        task = "rerank"
    # Only a causal model's last token has seen the whole text.
    usual_pooling = "last" if shape.causal else "mean"
    files = [tree.describe(part) for part in parts]
    pinned = Weights(
        source=source,
        format="gguf",
        files=files,
        task=task,
        shape=shape,
        served_size=sum(file.size for file in files),
        chat_template=chat_template.of_gguf(fields),
        pooling=None if pooling else usual_pooling,
    )
    return pinned, headers[0]
