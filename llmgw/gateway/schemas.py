"""Rewrites a JSON schema so that llama.cpp enforces it.

llama.cpp turns all of a request's schemas into one grammar. It copies a pattern's escapes into it, `\\d` too, and if
it then cannot read the grammar, it lets the model write anything.
"""

import re
from collections.abc import Iterator
from typing import Any

from llmgw.gateway import schema_keywords
from llmgw.gateway.gbnf import MOST_REPEATS

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
AT_RISK = re.compile(rb'"(?:pattern"|(?:min|max)(?:Length|Items)"|strict"\s*:\s*true)')
"""Tools without a match need no rewriting."""

_PIECE = re.compile(r"\[(?:\\.|[^\]\\])*\]?|\\.|\(\?[^:]|\{[0-9,]+\}", re.DOTALL)
# A hyphen that touches a class such as \w stands for itself, and must not make a range once the class is spelt out.
_ESCAPE_OR_HYPHEN = re.compile(r"(?P<before>-(?=\\[dws]))|\\(?P<escaped>.)(?P<after>(?<=[dws])-)?", re.DOTALL)
_HYPHEN = r"\x2d"
# A pattern is matched against the JSON text, in which a string cannot hold a bare tab, line break or quote.
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": " "}
_NOT_IN_STRINGS = r"\x00-\x1f\x22\x5c"
_KNOWN_LETTERS = "nrtxu"
_KNOWN_MARKS = "^$.[]()|{}*+?\\"


class Unenforceable(Exception):
    """Names a keyword of a schema, and its value, that llama.cpp cannot hold a model to."""


def make_enforceable(schema: Any, strict: bool) -> None:
    """Changes it in place. What cannot be enforced raises `Unenforceable`, or, unless `strict`, is only described."""
    for part in _parts(schema):
        # The model reads a loose tool's schema, and that is all that the API promises.
        if strict:
            schema_keywords.restate(part)
            if skipped := schema_keywords.skipped(part):
                raise Unenforceable(f"{skipped[0]} {part[skipped[0]]}"[:200])
        for keyword in _rewrite(part):
            rule = f"{keyword} {part.pop(keyword)}"
            if strict:
                raise Unenforceable(rule[:200])
            part["description"] = f"{part.get('description') or ''} ({rule})".lstrip()


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _parts(schema.get(keyword))
        for keyword in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(keyword), dict):
                yield from _parts(list(named.values()))


def _rewrite(part: dict[str, Any]) -> list[str]:
    """Returns the keywords that cannot be enforced."""
    beyond = [name for name in _COUNTS if isinstance(part.get(name), int) and part[name] > MOST_REPEATS]
    if isinstance(pattern := part.get("pattern"), str):
        try:
            part["pattern"] = _plain_pattern(pattern)
        except Unenforceable:
            beyond.append("pattern")
    return beyond


def _plain_pattern(pattern: str) -> str:
    if not (pattern.startswith("^") and pattern.endswith("$")):
        raise Unenforceable
    return _PIECE.sub(_plain_piece, pattern)


def _plain_piece(found: re.Match[str]) -> str:
    piece = found[0]
    if piece[0] == "[":
        return _ESCAPE_OR_HYPHEN.sub(_inside_class, piece)
    if piece[0] == "\\":
        return _outside_class(piece[1])
    if piece[0] == "{" and all(len(n) < 5 and int(n) <= MOST_REPEATS for n in re.findall("[0-9]+", piece)):
        return piece
    # Too many repeats, or a group such as a look-ahead, which it would skip.
    raise Unenforceable


def _inside_class(found: re.Match[str]) -> str:
    if found["before"]:
        return _HYPHEN
    escaped = found["escaped"]
    if escaped in _CLASSES:
        return _CLASSES[escaped] + (_HYPHEN if found["after"] else "")
    if escaped in _KNOWN_LETTERS:
        return found[0]
    if escaped.isalnum() or not escaped.isascii():
        raise Unenforceable
    return f"\\x{ord(escaped):02x}"


def _outside_class(escaped: str) -> str:
    if escaped in _CLASSES:
        return f"[{_CLASSES[escaped]}]"
    if escaped in "DWS":
        return f"[^{_CLASSES[escaped.lower()]}{_NOT_IN_STRINGS}]"
    if escaped in _KNOWN_LETTERS or escaped in _KNOWN_MARKS:
        return "\\" + escaped
    if escaped.isalnum():
        raise Unenforceable
    return escaped
