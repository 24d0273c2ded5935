"""Checkpoints that offer code of their own, laid out as well-known ones are, and whether an engine needs it."""

from tests.artifacts.models import byte_tokenizer, save_json, save_llama

AUTO_MAP = {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"}
TOKENIZER = {
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization.Own", None]},
}


def save(folder, model_type, architecture, *, auto_map=AUTO_MAP, tokenizer=None, vocabulary="tokenizer.json"):
    whole = {"version": "1.0", "decoder": None, **byte_tokenizer()}
    save_llama(
        folder,
        tokenizer=whole,
        head_dim=64,
        model_type=model_type,
        architectures=[architecture],
        auto_map=auto_map,
    )
    save_json(folder, {"tokenizer_config.json": tokenizer or {"tokenizer_class": "PreTrainedTokenizerFast"}})
    if vocabulary != "tokenizer.json":
        (folder / "tokenizer.json").unlink()
        (folder / vocabulary).write_text("YQ== 0\n")
    for name in ("configuration.py", "modeling.py", "tokenization.py"):
        (folder / name).write_text("raise SystemExit('this code was run')\n")
    return folder


CASES = {
    "as DeepSeek-V3": (False, lambda folder: save(folder, "deepseek_v3", "DeepseekV3ForCausalLM")),
    "as Kimi-K2": (
        True,
        lambda folder: save(
            folder, "kimi_k2", "DeepseekV3ForCausalLM", tokenizer=TOKENIZER, vocabulary="tiktoken.model"
        ),
    ),
    "as Nemotron-Super": (True, lambda folder: save(folder, "nemotron-nas", "DeciLMForCausalLM")),
    "a new type": (True, lambda folder: save(folder, "novel", "NovelForCausalLM")),
    "a tokenizer that has a usual file": (
        False,
        lambda folder: save(folder, "qwen2", "Qwen2ForCausalLM", auto_map={}, tokenizer=TOKENIZER),
    ),
    "a tokenizer that has none": (
        True,
        lambda folder: save(
            folder, "qwen2", "Qwen2ForCausalLM", auto_map={}, tokenizer=TOKENIZER, vocabulary="own.tiktoken"
        ),
    ),
}
