"""A YAML file as a tree of text, with line numbers.

Nothing is converted here. YAML's own guesses would read `07` as 7, `no` as false and `22:00` as 1320.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import yaml

from llmgw.util.errors import BadInput
from llmgw.util.text import decode

MAX_BYTES = 4 * 2**20
MAX_VALUES = 500_000
MAX_DEPTH = 40

# libyaml is ten times as fast, and takes a tab between a key and its value.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TAGS = {f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "map", "seq", "merge")}
# YAML takes these for letters. Anywhere but inside a phrase, they were meant as spaces, or came along unseen.
_FALSE_SPACES = "[\xa0\u2000-\u200b\u202f\u3000\ufeff]"
_FALSE_SPACE = re.compile(rf"(?<!\w){_FALSE_SPACES}|{_FALSE_SPACES}(?!\w)")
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
    """One value of a YAML file, with its line."""

    __slots__ = ("anchored", "depth", "key_lines", "line", "plain", "size", "value")

    def __init__(self, value: "str | list[Node] | dict[str, Node]", line: int, plain: bool = False) -> None:
        self.value = value
        self.line = line
        self.plain = plain
        """Whether a scalar had no quotes, so that `null` or nothing at all may mean no value."""
        self.anchored = False
        self.key_lines: dict[str, int] = {}
        self.size = 1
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


def _false_space(character: str) -> str:
    name = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
    return f"YAML takes the {name} on this line for a letter; type an ordinary space, or quote the value"


class _Builder:
    """Builds the tree from PyYAML's events, so that the limits hold before anything large is made."""

    def __init__(self, content: bytes, name: str) -> None:
        self.events: Iterator[Any] = yaml.parse(content, Loader=_LOADER)
        self.content, self.name = content, name
        self.anchors: dict[str, Node] = {}
        self.values = 0
        self.line = 1
        """Where the latest value starts."""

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
        self.line = line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refuse(line, "no &anchor above has this name; quote a value that starts with *")
            node = self.anchors[event.anchor]
            self.count(node.size, depth + node.depth)
            return node
        if event.tag is not None and event.tag not in _TAGS:
            raise self.refuse(line, "tags are not read; quote a value that starts with !")
        before = self.values
        self.count(1, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = self.scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([], line)
            node.value = list(self.children(node, depth))
        else:
            node = self.mapping(line, depth)
        node.size = self.values - before
        if event.anchor:
            node.anchored = True
            self.anchors[event.anchor] = node
        return node

    def count(self, values: int, depth: int) -> None:
        self.values += values
        if depth > MAX_DEPTH:
            raise self.refuse(self.line, f"lists and mappings are nested more than {MAX_DEPTH} deep")
        if self.values > MAX_VALUES:
            problem = f"with its aliases written out, the file holds over {MAX_VALUES:,} values; split it"
            raise self.refuse(self.line, problem)

    def scalar(self, event: Any) -> Node:
        node = Node(event.value, self.line, plain=not event.style and event.tag is None)
        self.count(len(event.value) // 64, 0)
        if event.anchor and node.is_empty:
            raise self.refuse(node.line, "this &anchor names nothing; quote a value that starts with &")
        if not event.style and (found := _FALSE_SPACE.search(event.value)):
            # A value can run on over several lines.
            lines = decode(self.content).splitlines()[node.line - 1 : event.end_mark.line + 1]
            further = next((n for n, text in enumerate(lines) if found[0] in text), 0)
            raise self.refuse(node.line + further, _false_space(found[0]))
        return node

    def children(self, parent: Node, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            child = self.node(event, depth + 1)
            parent.depth = max(parent.depth, child.depth + 1)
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
                # Tools disagree on which of two would win.
                if merged:
                    raise self.refuse(key.line, "`<<` is repeated; write one, as in `<<: [*first, *second]`")
                merged = value.value if isinstance(value.value, list) else [value]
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


def _why_not_text(content: bytes) -> tuple[int, str]:
    """The line and the cause, where PyYAML gives only an offset."""
    for line, text in enumerate(re.split("\r\n|\r|\n", decode(content)), 1):
        if "\ufffd" in text:
            return line, "this line is not UTF-8 (it may be Windows-1252); save the file as UTF-8"
        if odd := yaml.reader.Reader.NON_PRINTABLE.search(text):
            return line, f"the control character U+{ord(odd[0]):04X} has no place in YAML; remove it"
    return 1, "this is UTF-32, or UTF-16 with no byte order mark; save the file as UTF-8"


def _why_not_yaml(content: bytes, error: yaml.MarkedYAMLError, read_up_to: int) -> tuple[int, str]:
    """The line and the cause. `str(error)` would quote the line, which may hold a key."""
    assert error.problem_mark
    line, lines = error.problem_mark.line + 1, decode(content).splitlines()
    rest = "".join(lines[line - 1 : line])[error.problem_mark.column :]
    if rest.startswith("\t"):
        return line, "YAML allows no tab here; indent with spaces"
    if rest.startswith("```"):
        return line, "this ``` belongs to the page that the text was copied from; remove it"
    for number, text in enumerate(lines[read_up_to - 1 : line], read_up_to):
        if found := _FALSE_SPACE.search(re.split("[#'\"]", text)[0]):
            return number, _false_space(found[0])
    words = f"{error.problem} {error.context or ''}".strip()
    hint = next((f"; {hint}" for sign, hint in _HINTS if sign in words), "")
    if error.context_mark and any(sign in words for sign in ("flow", "quoted scalar", "simple key")):
        line = error.context_mark.line + 1
    return line, f"not valid YAML ({words}){hint}"


def read_tree(content: bytes, name: str) -> Node:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{name} is larger than {MAX_BYTES // 2**20} MiB, the limit for a YAML file")
    builder = _Builder(content, name)
    try:
        return builder.document()
    except yaml.reader.ReaderError:
        raise builder.refuse(*_why_not_text(content)) from None
    except UnicodeDecodeError:
        raise builder.refuse(
            builder.line, "a !tag here holds %-escapes that are not UTF-8; remove it"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise builder.refuse(*_why_not_yaml(content, error, builder.line)) from None
