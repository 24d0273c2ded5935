"""Runs in vLLM's or SGLang's Python, and lists what that engine has code of its own for."""

import re
from importlib.metadata import version
from pathlib import Path


def _flat(values):
    return {name for value in values for name in ([value] if isinstance(value, str) else value or [])}


def _of_transformers():
    import transformers
    from transformers.models.auto import modeling_auto, processing_auto, tokenization_auto

    kinds = (
        "",
        "_FOR_CAUSAL_LM",
        "_FOR_IMAGE_TEXT_TO_TEXT",
        "_FOR_MULTIMODAL_LM",
        "_FOR_SEQUENCE_CLASSIFICATION",
    )
    mappings = [getattr(modeling_auto, f"MODEL{kind}_MAPPING_NAMES") for kind in kinds]
    exported = dir(transformers)
    return {
        # An engine has registered some of its own here by now.
        "model_types": set(transformers.CONFIG_MAPPING.keys()),
        "model_classes": _flat(name for mapping in mappings for name in mapping.values()),
        "tokenizer_classes": {
            name.removesuffix("Fast") for name in exported if re.search(r"(Tokenizer(Fast)?|Backend)$", name)
        },
        "types_with_tokenizer": {
            *tokenization_auto.TOKENIZER_MAPPING_NAMES,
            *tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
        },
        "processor_classes": _flat(processing_auto.PROCESSOR_MAPPING_NAMES.values()),
        "types_with_processor": set(processing_auto.PROCESSOR_MAPPING_NAMES),
    }


def _defined(package, folders, pattern):
    """Reads the source, because many of these modules cannot be imported without a GPU."""
    root = Path(package.__file__).parent
    texts = (path.read_text() for folder in folders for path in (root / folder).rglob("*.py"))
    return {name for text in texts for name in re.findall(pattern, text, re.MULTILINE)}


def _of_vllm():
    import vllm
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.tokenizers import registry
    from vllm.transformers_utils import config

    folders = ["transformers_utils/processors", "model_executor/models", "models"]
    processors = _defined(vllm, folders, r"^class ([A-Z]\w*Processor)\b")
    names = {
        "model_types": {*config._CONFIG_REGISTRY},
        "model_classes": set(ModelRegistry.get_supported_archs()),
        "types_with_tokenizer": registry._MODEL_TYPES_WITH_INCORRECT_TOKENIZER_CLASS,
        "processor_classes": {name for name in processors if not re.search("MultiModal|Image|Logits", name)},
    }
    return names, config.get_config, registry.get_tokenizer


def _of_sglang():
    import sglang
    from sglang.srt.multimodal.customized_mm_processor_utils import _CUSTOMIZED_MM_PROCESSOR
    from sglang.srt.utils.hf_transformers import get_config, get_tokenizer

    entries = _defined(sglang, ["srt/models"], r"^EntryClass\b[^=\n]*= (\[[^\]]*\]|\w+)")
    names = {
        "model_classes": {
            name for entry in entries for name in re.findall(r"\b[A-Z]\w+", re.sub("#.*", "", entry))
        },
        "types_with_processor": set(_CUSTOMIZED_MM_PROCESSOR),
    }
    return names, get_config, get_tokenizer


def _failure(folder, get_config, get_tokenizer):
    try:
        get_config(folder, trust_remote_code=False)
        tokenizer = get_tokenizer(folder, trust_remote_code=False)
    except (ValueError, RuntimeError, OSError) as error:
        return str(error)
    # vLLM starts all the same on Kimi-K2, with a tokenizer that splits text by a pattern that is not the model's.
    if "TokenizersBackend" in type(tokenizer).__name__ and Path(folder, "tiktoken.model").exists():
        return "it made a tokenizer of the bare vocabulary, with a guessed pattern"
    return None


def answer(question):
    engine = question["engine"]
    own, get_config, get_tokenizer = {"vllm": _of_vllm, "sglang": _of_sglang}[engine]()
    names = {key: sorted(names | own.get(key, set())) for key, names in _of_transformers().items()}
    return {
        "version": version(engine),
        "transformers": version("transformers"),
        "names": names,
        "failures": [_failure(folder, get_config, get_tokenizer) for folder in question["folders"]],
    }
