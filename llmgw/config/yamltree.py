"""A YAML file as a tree of text, with line numbers.

Nothing is converted here. YAML's own guesses would read `07` as 7, `no` as false and `22:00` as 1320.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from llmgw.util.errors import BadInput

MAX_BYTES = 4 * 2**20
MAX_VALUES = 500_000
MAX_DEPTH = 40

# libyaml is ten times as fast, and takes a tab between a key and its value.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TAGS = {f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "map", "seq", "merge")}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_HINTS = (
    ("mapping values are not allowed", "check the indentation, and quote a value that holds `: `"),
    ("could not find expected ':'", "write `key: value`, with a space after the colon"),
    ("cannot start any token", "quote a value that starts with @, ` or %"),
    ("unknown escape", "put a value with backslashes in single quotes"),
    ("nesting depth", f"nest at most {MAX_DEPTH} deep"),
    ("quoted scalar", "close the quote"),
    ("flow", "close the bracket, and put commas between its items"),
    ("block", "check the indentation"),
)


class Node:
    __slots__ = ("anchored", "depth", "key_lines", "line", "plain", "size", "value")

    def __init__(self, value: "str | list[Node] | dict[str, Node]", line: int, plain: bool = False) -> None:
        self.value = value
        self.line = line
        self.plain = plain
        """Whether a scalar had no quotes, so that `null` or nothing at all may mean no value."""
        self.anchored = False
        self.key_lines: dict[str, int] = {}
        self.size = 1 + len(value) // 64 if isinstance(value, str) else 1
        """In values, with every alias written out. Long text counts as several."""
        self.depth = 0

    @property
    def is_empty(self) -> bool:
        return self.plain and self.value == ""

    @property
    def is_null(self) -> bool:
        return self.plain and self.value in ("", "~", "null", "Null", "NULL")

    def data(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        return self.value if isinstance(self.value, str) else [node.data() for node in self.value]


def located(name: str, line: int, problem: str) -> str:
    return f"{name}, line {line}: {problem}"


def show_key(key: str) -> str:
    """Stops where a key would, because `api_key:secret` with no space is read as one long key."""
    start = re.split(r"(?<=.)[\s:=]", key, maxsplit=1)[0][:60]
    return f"`{repr(start)[1:-1]}{'' if start == key else '...'}`"


class _Builder:
    def __init__(self, text: str, name: str, damaged: bool) -> None:
        self.events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self.name = name
        self.damaged = damaged
        self.anchors: dict[str, Node] = {}

    def refuse(self, line: int, problem: str) -> BadInput:
        return BadInput(located(self.name, line, problem))

    def document(self) -> Node:
        found = Node("", 1, plain=True)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent) and not (node := self.node(event, 0)).is_empty:
                if not found.is_empty:
                    raise self.refuse(node.line, "a second document starts here; remove the `---` above it")
                found = node
        return found

    def node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refuse(line, "no &anchor above has this name; quote a value that starts with *")
            return self.anchors[event.anchor]
        if event.tag is not None and event.tag not in _TAGS:
            raise self.refuse(line, "tags are not read; quote a value that starts with !")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(event.value, line, plain=not event.style and event.tag is None)
            if self.damaged and "\ufffd" in event.value:
                raise self.refuse(line, "this line is not UTF-8 text; save the file as UTF-8")
            if event.anchor and node.is_empty:
                raise self.refuse(line, "this &anchor names nothing; quote a value that starts with &")
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([], line)
            node.value = list(self.children(node, depth))
        else:
            node = self.mapping(line, depth)
        if event.anchor:
            node.anchored = True
            self.anchors[event.anchor] = node
        return node

    def children(self, parent: Node, depth: int) -> Iterator[Node]:
        too_deep = f"lists and mappings are nested more than {MAX_DEPTH} deep"
        if depth > MAX_DEPTH:
            raise self.refuse(parent.line, too_deep)
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            child = self.node(event, depth + 1)
            parent.size += child.size
            parent.depth = max(parent.depth, child.depth + 1)
            if parent.depth > MAX_DEPTH:
                raise self.refuse(parent.line, too_deep)
            if parent.size > MAX_VALUES:
                raise self.refuse(
                    event.start_mark.line + 1,
                    f"with its aliases written out, the file holds over {MAX_VALUES:,} values; split it",
                )
            yield child

    def mapping(self, line: int, depth: int) -> Node:
        entries: dict[str, Node] = {}
        node = Node(entries, line)
        merged: list[Node] = []
        children = self.children(node, depth)
        for key, value in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                raise self.refuse(key.line, "a key must be text; quote a value that starts with { or [")
            if key.plain and key.value == "<<":
                merged += value.value if isinstance(value.value, list) else [value]
                if not all(isinstance(source.value, dict) for source in merged):
                    raise self.refuse(key.line, "`<<` takes a mapping or a list of them, such as *defaults")
            elif key.value in entries:
                first = node.key_lines[key.value]
                raise self.refuse(key.line, f"{show_key(key.value)} is repeated from line {first}; keep one")
            else:
                entries[key.value], node.key_lines[key.value] = value, key.line
        for source in merged:
            assert isinstance(source.value, dict)
            for inherited, value in source.value.items():
                entries.setdefault(inherited, value)
                node.key_lines.setdefault(inherited, source.key_lines[inherited])
        return node


def _decode(content: bytes) -> tuple[str, bool]:
    """The text, and whether some of it could not be decoded, which does no harm in a comment."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and content[:2].count(0) == 1:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        return content.decode(encoding), False
    except UnicodeDecodeError:
        return content.decode(encoding, errors="replace"), True


def _with_tabs_expanded(text: str, name: str, damaged: bool) -> Node | None:
    """YAML forbids indenting with tabs. Such a file is read if it means one thing at any usual width."""
    pieces = re.split(r"(?m)^([ \t]*(?:-[ \t]+)*)", text)
    readings = []
    for width in (2, 4, 8):
        spaced = "".join(piece.expandtabs(width) if i % 2 else piece for i, piece in enumerate(pieces))
        with suppress(yaml.YAMLError):
            readings.append(_Builder(spaced, name, damaged).document())
    return readings[0] if readings and all(r.data() == readings[0].data() for r in readings) else None


def _syntax_error(error: yaml.MarkedYAMLError, name: str) -> BadInput:
    # `str(error)` would quote the line, which may hold a key.
    words = f"{error.problem} {error.context or ''}".strip()
    hint = next((f"; {hint}" for sign, hint in _HINTS if sign in words), "")
    unclosed = any(sign in words for sign in ("flow", "quoted scalar", "simple key"))
    mark = (error.context_mark if unclosed else None) or error.problem_mark
    return BadInput(located(name, mark.line + 1 if mark else 1, f"not valid YAML ({words}){hint}"))


def read_tree(content: bytes, name: str) -> Node:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{name} is larger than {MAX_BYTES // 2**20} MiB, the limit for a YAML file")
    text, damaged = _decode(content)
    text = re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff").rstrip("\x1a"))
    # Text copied from a web page has no-break spaces in its indentation and after its keys.
    text = re.sub(r"(?m)^[ \xa0-]*(?:\w[\w./-]*:[ \xa0]+)?", lambda m: m[0].replace("\xa0", " "), text)
    if fence := re.search(r"(?m)^```", text):
        problem = "this ``` belongs to the page that the text was copied from; remove it"
        raise BadInput(located(name, text.count("\n", 0, fence.start()) + 1, problem))
    if odd := _UNPRINTABLE.search(text):
        problem = f"the control character U+{ord(odd[0]):04X} has no place in YAML; is this a text file?"
        raise BadInput(located(name, text.count("\n", 0, odd.start()) + 1, problem))
    try:
        return _Builder(text, name, damaged).document()
    except yaml.MarkedYAMLError as error:
        tab = re.search(r"(?m)^[ -]*\t", text)
        if tab and (tree := _with_tabs_expanded(text, name, damaged)):
            return tree
        line = error.problem_mark.line if error.problem_mark else 0
        if tab and re.match(r"[ -]*\t", "".join(text.split("\n")[line : line + 1])):
            problem = "the tab on this line leaves its depth unclear; indent with spaces"
            raise BadInput(located(name, line + 1, problem)) from None
        raise _syntax_error(error, name) from None
