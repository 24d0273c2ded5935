"""Checks a grammar in llama.cpp's notation. Given one that it cannot read, llama.cpp answers as if there were none."""

import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

MOST_REPEATS = 1999
DEEPEST = 100
LONGEST = 256 * 1024
"""Checking more would hold up every stream."""

_ESCAPE = r'\\(?:[trn\\"\[\]]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})'
_TOKEN = re.compile(
    rf"""(?P<space>[ \t]+|\#[^\r\n]*)
    |(?P<newline>[\r\n])
    |(?P<rule>[A-Za-z0-9-]+)[ \t]*::=
    |(?P<name>[A-Za-z0-9-]+)
    |(?P<terminal>"(?:[^"\\]|{_ESCAPE})*"|\[(?:[^\]\\]|{_ESCAPE})*\]|\.)
    |(?P<repeat>[*+?]|\{{\s*[0-9]{{1,9}}\s*(?:,\s*(?:[0-9]{{1,9}}\s*)?)?\}})
    |(?P<open>\()|(?P<close>\))|(?P<bar>\|)""",
    re.VERBOSE,
)


class BadGrammar(Exception):
    """Says what is wrong with a grammar."""


@dataclass(slots=True)
class _Group:
    """Follows a rule's body, or a part of it in parentheses, to find the rules with which it can begin."""

    leftmost: set[str] = field(default_factory=set)
    required: int = 0
    """The items so far in the present alternative that cannot be left out."""

    def add(self, begins_with: set[str]) -> None:
        if not self.required:
            self.leftmost |= begins_with
        self.required += 1


def check(grammar: str) -> None:
    """Raises `BadGrammar`."""
    if len(grammar) > LONGEST:
        raise BadGrammar(f"it has more than {LONGEST:,} characters")
    leftmost, used = _read(grammar)
    if missing := (used | {"root"}) - leftmost.keys():
        raise BadGrammar(f"the rule `{min(missing)[:100]}` is not defined")
    try:
        TopologicalSorter(leftmost).prepare()
    except CycleError as error:
        raise BadGrammar(f"the rule `{error.args[1][0][:100]}` is left-recursive") from None


def _read(grammar: str) -> tuple[dict[str, set[str]], set[str]]:
    """For each rule, those with which it can begin; and all the rules that are used."""
    leftmost: dict[str, set[str]] = {}
    used: set[str] = set()
    groups: list[_Group] = []
    position, previous = 0, ""
    while position < len(grammar):
        if grammar.startswith(("<", "!<"), position):
            # llama.cpp aborts when the model writes a token that ends the text before such a term and runs on.
            raise BadGrammar("it names a token in angle brackets; give the token's text in quotes")
        token = _TOKEN.match(grammar, position)
        if token is None or not _may_follow(kind := str(token.lastgroup), previous, len(groups)):
            raise BadGrammar(f"it cannot be read from {grammar[position : position + 20]!r} on")
        position = token.end()
        if kind == "newline" and len(groups) == 1 and previous not in ("rule", "bar"):
            groups.clear()
        if kind in ("space", "newline"):
            continue
        if kind == "rule":
            groups.append(_Group())
            leftmost[token["rule"]] = groups[0].leftmost
        elif kind == "name":
            used.add(token[0])
            groups[-1].add({token[0]})
        elif kind == "terminal":
            groups[-1].add(set())
        elif kind == "open":
            if len(groups) > DEEPEST:
                raise BadGrammar(f"its parentheses are nested more than {DEEPEST} deep")
            groups.append(_Group())
        elif kind == "close":
            inner = groups.pop()
            groups[-1].add(inner.leftmost)
        elif kind == "bar":
            groups[-1].required = 0
        elif _is_optional(token[0]) and previous != "repeat":
            groups[-1].required -= 1
        previous = kind
    if len(groups) > 1:
        raise BadGrammar("a parenthesis is not closed")
    return leftmost, used


def _may_follow(kind: str, previous: str, depth: int) -> bool:
    """`depth` is 0 between rules, 1 in a rule, and more inside parentheses."""
    if kind in ("space", "newline"):
        return True
    if kind == "rule":
        return depth == 0
    if kind == "close":
        return depth > 1
    if kind == "repeat" and previous in ("rule", "open", "bar"):
        return False
    return depth > 0


def _is_optional(repeat: str) -> bool:
    counts = [int(digits) for digits in re.findall("[0-9]+", repeat)]
    if not counts:
        return repeat != "+"
    if max(counts) > MOST_REPEATS:
        raise BadGrammar(f"it repeats an item more than {MOST_REPEATS} times")
    return counts[0] == 0
