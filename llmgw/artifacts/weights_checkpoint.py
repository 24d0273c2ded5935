"""Pins a safetensors checkpoint as vLLM and SGLang load it: which of its files they get, and what it is."""

import math
import re
from collections.abc import Iterable
from typing import Any

from llmgw.artifacts import chat_template, file_kinds, mistral, own_code
from llmgw.artifacts.convert.conversion import FAMILIES, Conversion
from llmgw.artifacts.convert.safetensors import (
    INDEX,
    SINGLE,
    StoredTensor,
    find_tensors,
    read_header,
    read_tensors,
    tensor_files,
)
from llmgw.artifacts.shape import input_limit_of, shape_of
from llmgw.artifacts.tree import Tree, quoted
from llmgw.artifacts.weights_config import classes_of, modules_of, pooling_of, task_of
from llmgw.proto.weights import Selection, Weights
from llmgw.util.errors import BadInput, Refused

# Only names that are known. Pickles and Python files run code when they are loaded.
_SETTINGS = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken"
    r"|chat_template|(video_)?preprocessor_config|processor_config|quant(ize|ization)?_config|hf_quant_config"
    r"|modules|sentence_bert_config|config_sentence_transformers)\.json"
)
_OTHERS = re.compile(
    r"(chat_template|additional_chat_templates/[^/]+)\.jinja|(merges|vocab)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model"
)


def is_offered(tree: Tree) -> bool:
    return INDEX in tree.names or mistral.has_tensors(tree) or bool(tensor_files(tree))


def pin(tree: Tree, source: str, quant: str | None, selection: Selection) -> Weights:
    if _takes_mistral_format(tree, quant, selection):
        return _pin_mistral(tree, source)
    tensors = find_tensors(tree)
    config, output_type = tree.json("config.json"), (quant or "F16").upper()
    names = {tensor.file for tensor in tensors.values()}
    misnamed = {name for name in names if not name.endswith(".safetensors")}
    if misnamed and source.startswith("shared:"):
        raise BadInput(
            f"{min(misnamed)} in {tree.label} holds safetensors, which an engine finds in a shared folder only "
            "by their name; add .safetensors to it, or use a file: source"
        )
    if SINGLE not in names and INDEX in tree.names:
        names.add(INDEX)
    size = _loaded_size(tensors.values(), quantized=bool(config.get("quantization_config")))
    settings = _settings(tree)
    for folder, kind in modules_of(tree).items():
        settings |= {name for name in [f"{folder}/config.json"] if name in tree.names}
        if kind == "Dense":
            if (name := f"{folder}/{SINGLE}") not in tree.names:
                raise Refused(f"{tree.label} lacks {quoted(name)}; save that step as safetensors")
            size += sum(tensor.size for tensor in read_header(tree, name).values())
            names.add(name)
    if selection.code:
        settings |= own_code.files(tree) - names
    for name in sorted(settings):
        check_file(tree, name)
    conversion, refusal = None, None
    try:
        conversion = Conversion(tree, output_type)
    except Refused as error:
        # Naming a type asks for the conversion. Otherwise vLLM and SGLang may still serve the files.
        if quant:
            raise
        refusal = str(error)
    pinned = Weights(
        source=source,
        format="safetensors",
        files=[
            tree.describe(name).model_copy(update={"misnamed": name in misnamed})
            for name in sorted(names | settings)
        ],
        served_size=conversion.size if conversion else None,
        converted_to=output_type if conversion else None,
        unconvertible=refusal,
        checkpoint_size=size,
    )
    return with_settings(pinned, tree)


def with_settings(pinned: Weights, tree: Tree) -> Weights:
    """Adds all that the settings files say, which takes none of the tensors."""
    config = tree.json("config.json")
    # The converter writes a BERT model's pooling into the file, and a Llama model's is left to a flag.
    lacks_pooling = pinned.converted_to and config.get("model_type") == "llama"
    return pinned.model_copy(
        update={
            "task": task_of(tree, config),
            "shape": shape_of(_with_quantization(tree, config), input_limit_of(tree, config)),
            "classes": classes_of(config),
            "chat_template": chat_template.of_checkpoint(tree),
            "own_code": own_code.of_checkpoint(tree),
            "own_pooling": pooling_of(tree) if "Pooling" in modules_of(tree).values() else None,
            "pooling": pooling_of(tree) if lacks_pooling else None,
        }
    )


def _with_quantization(tree: Tree, config: dict[str, Any]) -> dict[str, Any]:
    """NVIDIA's checkpoints may name their method only in a file of its own."""
    return {"quantization": tree.json("hf_quant_config.json", optional=True).get("quantization")} | config


def _takes_mistral_format(tree: Tree, quant: str | None, selection: Selection) -> bool:
    """Of two formats only one is downloaded: Mistral's, as vLLM would choose, unless another engine needs the other."""
    if not mistral.has_tensors(tree):
        return False
    if "config.json" not in tree.names or not tensor_files(tree):
        if quant:
            raise Refused(
                f"{tree.label} is in Mistral's own format, which llmgw does not convert; remove :{quant}"
            )
        return True
    convertible = str(tree.json("config.json").get("model_type")) in FAMILIES
    return selection.mistral_format and mistral.has_tokenizer(tree) and not quant and not convertible


def _pin_mistral(tree: Tree, source: str) -> Weights:
    if not mistral.has_tokenizer(tree):
        raise BadInput(
            f"{tree.label} is in Mistral's own format, but has no tekken.json or tokenizer.model.v*"
        )
    tensors = read_tensors(tree, tensor_files(tree, mistral_format=True))
    settings = _settings(tree) | set(filter(mistral.TOKENIZER.fullmatch, tree.names))
    settings |= {name for name in (mistral.PARAMS, mistral.INDEX) if name in tree.names}
    for name in sorted(settings):
        check_file(tree, name)
    params = mistral.settings_of(tree)
    quantized = bool(params.get("quantization") or params.get("quantization_config"))
    return Weights(
        source=source,
        format="safetensors",
        files=[tree.describe(name) for name in sorted(settings | {t.file for t in tensors.values()})],
        shape=shape_of(params),
        unconvertible=f"cannot convert {tree.label} from Mistral's own format; use a GGUF build of the model",
        checkpoint_size=_loaded_size(tensors.values(), quantized=quantized),
        classes=classes_of(params),
        chat_template=chat_template.of_checkpoint(tree),
        mistral_format=True,
    )


def _settings(tree: Tree) -> set[str]:
    return {name for name in tree.names if _SETTINGS.fullmatch(name) or _OTHERS.fullmatch(name)}


def _loaded_size(tensors: Iterable[StoredTensor], *, quantized: bool) -> int:
    """The engines load 32-bit floats in 16 bits, but for the scales of a quantised checkpoint."""
    return sum(
        2 * math.prod(tensor.shape) if tensor.dtype == "F32" and not quantized else tensor.size
        for tensor in tensors
    )


def check_file(tree: Tree, name: str) -> None:
    """Refuses a file that is not what its name says, since it goes to every node as it is."""
    if name.endswith(".json"):
        if _SETTINGS.fullmatch(name):
            tree.json(name, list if name == "modules.json" else dict)
        else:
            tree.json(name, object)
    elif _OTHERS.fullmatch(name) or mistral.TOKENIZER.fullmatch(name) or own_code.FILES.fullmatch(name):
        # The Hub's copy of a file is checked by its digest, and reading it here would cost a request.
        head = b"" if tree.remote else tree.read(name, 0, file_kinds.HEAD)
        if file_kinds.kind_of(head) in ("lfs pointer", "html"):
            raise BadInput(f"{name} in {tree.label} {file_kinds.mistake(head, '')}")
        if name == "chat_template.jinja" and not re.search(rb"\{[%{]", tree.whole(name)):
            raise BadInput(f"{name} in {tree.label} is not a chat template")
    else:
        read_header(tree, name)
        return
    tree.check_public(name)
