"""Carries tokenizer.json over. llama.cpp has each way of splitting text built in under a name, so a
tokenizer is recognised by its definition, and any other is refused."""

from typing import Any

from gguf import GGUFWriter, TokenType

from llmgw.artifacts.convert.recipe import UnsupportedSetting, require
from llmgw.artifacts.tree import Tree, quoted
from llmgw.util.errors import BadInput

_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_SPLIT = {"type": "Split", "pattern": {"Regex": _LLAMA_3_WORDS}, "behavior": "Isolated", "invert": False}
# llama.cpp's name: the pre-tokenizer's steps, and whether a word in the vocabulary skips the merges.
_BYTE_LEVEL: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([_BYTES], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTES], False),
    "llama-bpe": ([_SPLIT, _BYTES | {"use_regex": False}], True),
}
_CHECKED_BPE = "byte-level BPE as in Llama 3, SmolLM and GPT-2"


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A stage of the pipeline as a flat list, less what changes only offsets."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        (inner,) = (value for key, value in stage.items() if key != "type")
        return [step for part in inner for step in _steps(part)]
    defaults = {"use_regex": True} if stage["type"] == "ByteLevel" else {}
    return [defaults | {key: value for key, value in stage.items() if key != "trim_offsets"}]


def _frame(tokenizer: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The tokens that are put before and after every text."""
    steps = [step for step in _steps(tokenizer.get("post_processor")) if step["type"] != "ByteLevel"]
    match steps:
        case []:
            return [], []
        case [{"type": "BertProcessing", "cls": [_, first], "sep": [_, last]}]:
            return [first], [last]
        case [{"type": "TemplateProcessing", "single": pieces, "special_tokens": special}]:
            ids: list[Any] = [
                token
                for piece in pieces
                for token in (
                    special[piece["SpecialToken"]["id"]]["ids"] if "SpecialToken" in piece else [None]
                )
            ]
            return ids[: ids.index(None)], ids[ids.index(None) + 1 :]
    raise UnsupportedSetting("the tokenizer's post-processor", [step["type"] for step in steps], "templates")


def _vocabulary(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    # Embedding tables are often padded past the tokenizer's last token.
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    listed = [(index, text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()]
    for added in tokenizer.get("added_tokens") or []:
        flags = ["lstrip", "rstrip", "single_word", *(["normalized"] if tokenizer.get("normalizer") else [])]
        if flag := next((flag for flag in flags if added.get(flag)), None):
            raise UnsupportedSetting(
                f"the added token with {flag},", added["content"], "those matched as written"
            )
        kind = TokenType.CONTROL if added.get("special") else TokenType.USER_DEFINED
        listed.append((added["id"], added["content"], kind))
    for index, text, kind in listed:
        if not 0 <= index < size or not isinstance(text, str):
            raise BadInput(f"the token {quoted(text)} has no place among the model's {size:,} embeddings")
        tokens[index], kinds[index] = text, kind
    if len(set(tokens)) != size:
        raise BadInput("tokenizer.json gives one token two ids")
    return tokens, kinds


def add_byte_level(writer: GGUFWriter, tree: Tree, config: dict[str, Any], size: int) -> None:
    if "tokenizer.json" not in tree.names and "tokenizer.model" in tree.names:
        raise UnsupportedSetting("the tokenizer", "SentencePiece", _CHECKED_BPE)
    tokenizer = tree.json("tokenizer.json")
    model = tokenizer["model"]
    kind = "SentencePiece" if model.get("byte_fallback") else model.get("type", "BPE")
    if kind != "BPE":
        raise UnsupportedSetting("the tokenizer", kind, _CHECKED_BPE)
    if normalizer := _steps(tokenizer.get("normalizer")):
        raise UnsupportedSetting("the tokenizer's normalizer", normalizer, _CHECKED_BPE)
    steps = _steps(tokenizer.get("pre_tokenizer"))
    name = next((name for name, (known, _) in _BYTE_LEVEL.items() if known == steps), None)
    if name is None:
        raise UnsupportedSetting("the pre-tokenizer", steps, _CHECKED_BPE)
    require({"ignore_merges": bool(model.get("ignore_merges"))}, "ignore_merges", _BYTE_LEVEL[name][1])
    require(model, "dropout", 0)
    require(model, "continuing_subword_prefix", "")
    require(model, "end_of_word_suffix", "")
    before, after = _frame(tokenizer)
    if len(before) > 1 or after:
        raise UnsupportedSetting(
            "the tokenizer's frame", [*before, "text", *after], "at most one token, in front"
        )
    tokens, kinds = _vocabulary(tokenizer, size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]])
    writer.add_add_bos_token(bool(before))
    settings = tree.json("tokenizer_config.json", optional=True)

    def ids_of(role: str, *others: dict[str, Any]) -> list[int]:
        named = settings.get(f"{role}_token")
        named = named["content"] if isinstance(named, dict) else named
        ids: list[Any] = [tokens.index(named)] if named in tokens else []
        for other in others:
            given = other.get(f"{role}_token_id")
            ids += given if isinstance(given, list) else [given]
        return [index for index in dict.fromkeys(ids) if isinstance(index, int) and 0 <= index < size]

    # Many chat models name the token that ends a turn only in generation_config.json.
    ends = ids_of("eos", tree.json("generation_config.json", optional=True), config)
    if not 1 <= len(ends) <= 3:
        raise UnsupportedSetting("the list of end tokens", ends, "one to three")
    setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(setters, ends, strict=False):
        add(index)
    writer.add_bos_token_id((before or ids_of("bos", config) or ends)[0])
    _add_chat_template(writer, tree, settings)


def _add_chat_template(writer: GGUFWriter, tree: Tree, settings: dict[str, Any]) -> None:
    template = settings.get("chat_template")
    if "chat_template.jinja" in tree.names:
        template = tree.whole("chat_template.jinja").decode(errors="replace")
        # This text goes to every node as it is, and the file may be a link to any other on the server.
        if "{%" not in template or "messages" not in template:
            raise BadInput("chat_template.jinja is not a chat template")
    if template:
        writer.add_chat_template(template)


def _respelled(text: str, kind: TokenType) -> str:
    """WordPiece marks the pieces that continue a word, and llama.cpp those that start one."""
    if kind != TokenType.NORMAL:
        return text
    return text[2:] if text.startswith("##") else "\u2581" + text


def add_word_piece(writer: GGUFWriter, tree: Tree, size: int) -> None:
    tokenizer, checked = tree.json("tokenizer.json"), "uncased WordPiece for BERT"
    model = tokenizer["model"]
    if (kind := model.get("type", "BPE" if "merges" in model else "WordPiece")) != "WordPiece":
        raise UnsupportedSetting("the tokenizer", kind, checked)
    require(model, "continuing_subword_prefix", "##")
    require(model, "max_input_chars_per_word", 100)
    match _steps(tokenizer.get("normalizer")):
        # llama.cpp always lowers case and strips accents.
        case [{"type": "BertNormalizer", "lowercase": True} as normalizer]:
            for key in ("clean_text", "handle_chinese_chars", "strip_accents"):
                require(normalizer, key, True)
        case other:
            raise UnsupportedSetting("the tokenizer's normalizer", other, checked)
    if (steps := _steps(tokenizer.get("pre_tokenizer"))) != [{"type": "BertPreTokenizer"}]:
        raise UnsupportedSetting("the pre-tokenizer", steps, checked)
    before, after = _frame(tokenizer)
    if len(before) != 1 or len(after) != 1:
        raise UnsupportedSetting("the tokenizer's frame", [*before, "text", *after], "one token on each side")
    tokens, kinds = _vocabulary(tokenizer, size)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(list(map(_respelled, tokens, kinds)))
    writer.add_token_types(kinds)
    writer.add_bos_token_id(before[0])
    writer.add_eos_token_id(after[0])
    writer.add_sep_token_id(after[0])
    writer.add_unk_token_id(tokens.index(model["unk_token"]))
    for text, add in (("[PAD]", writer.add_pad_token_id), ("[MASK]", writer.add_mask_token_id)):
        if text in tokens:
            add(tokens.index(text))
