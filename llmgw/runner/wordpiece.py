"""Tokenises in llama.cpp's place for a model with a WordPiece vocabulary.

llama.cpp keeps only the first code point of a decomposed character, which loses most of a Hangul syllable. It also
keeps combining marks, and splits words of any length. The vocabulary is read from the GGUF file, so it does not
matter who converted the model, or when.
"""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer, Truncation, models, normalizers, pre_tokenizers

from llmgw.artifacts.gguf_header import read_vocabulary
from llmgw.artifacts.tree import LocalTree
from llmgw.proto.runner import RERANK_PATH

_NORMAL, _UNUSED = 1, 5
"""GGUF's types of token."""
_STARTS_WORD = "\u2581"
_UNKNOWN_WORD = "\U0001fb00"
"""A symbol that is in no vocabulary."""
_TOO_LONG = Truncation(2**17)
"""No engine takes so many tokens. Keeping more would only fill memory before it refuses them."""


class WordPiece:
    """Rewrites the texts of a request so that llama.cpp gets the right tokens of them."""

    def __init__(self, fields: dict[str, Any]) -> None:
        tokens: list[str] = fields["tokenizer.ggml.tokens"]
        kinds = fields.get("tokenizer.ggml.token_type") or [_NORMAL] * len(tokens)

        def special(*names: str, default: int) -> int:
            given = (fields.get(f"tokenizer.ggml.{name}_token_id") for name in names)
            return next((int(index) for index in given if index is not None), default)

        # The defaults and the misspelling are llama.cpp's.
        self._first, self._last = special("bos", "cls", default=101), special("seperator", default=102)
        self._unknown = special("unknown", default=100)
        framing = {self._first, self._last, self._unknown}
        whole = framing | {index for index, kind in enumerate(kinds) if kind not in (_NORMAL, _UNUSED)}
        self._pieces = [text if index in whole else _as_piece(text) for index, text in enumerate(tokens)]

        lowercase = fields.get("tokenizer.ggml.normalizer.lowercase")
        if lowercase is None:
            # llmgw's converter writes no name, and takes only models that lower case.
            capitals = sum(text != text.lower() and text[:1] != "[" for text in tokens)
            lowercase = "general.name" not in fields or capitals < len(tokens) / 100
        vocabulary = {text: index for index, text in enumerate(self._pieces)}
        tokenizer = Tokenizer(
            models.WordPiece(vocabulary, unk_token=tokens[self._unknown], max_input_chars_per_word=100)
        )
        tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=fields.get("tokenizer.ggml.normalizer.strip_accents")
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens([tokens[index] for index in sorted(whole)])
        tokenizer.truncation = _TOO_LONG
        self._tokenizer = tokenizer.compile()

    def rewrite(self, path: str, body: bytes) -> bytes:
        """A body that is not as the API has it is left for the engine to refuse."""
        # llama.cpp ranks only text, but takes tokens to embed.
        names, change = (
            (("query", "documents", "texts"), self._respelled)
            if path == RERANK_PATH
            else (("input", "content"), self._tokens)
        )
        try:
            fields: dict[str, Any] = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            for name in fields.keys() & names:
                given = msgspec.json.decode(fields[name])
                if isinstance(given, str):
                    fields[name] = change(given)
                # A list that holds a number is one input, of tokens.
                elif isinstance(given, list) and not any(isinstance(each, int) for each in given):
                    fields[name] = [change(each) if isinstance(each, str) else each for each in given]
            return msgspec.json.encode(fields)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return body

    def _tokens(self, text: str) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode([self._first, *self._tokenizer.encode(text).ids, self._last]))

    def _respelled(self, text: str) -> str:
        """Text in which llama.cpp finds the right tokens, since nothing in it is left to normalise."""
        ids = self._tokenizer.encode(text).ids
        pieces = (_UNKNOWN_WORD if index == self._unknown else self._pieces[index] for index in ids)
        return " ".join(pieces).replace(" ##", "")


def _as_piece(token: str) -> str:
    """llama.cpp marks the pieces that start a word, and WordPiece those that continue one."""
    return token[1:] if token.startswith(_STARTS_WORD) else "##" + token


def load(model: Path) -> WordPiece | None:
    with LocalTree(str(model.parent), {model.name: model}) as tree:
        fields = read_vocabulary(tree, model.name, "bert")
    return WordPiece(fields) if fields else None
