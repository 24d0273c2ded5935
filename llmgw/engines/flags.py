"""Takes `args` as people type them, and checks them against the flags that an engine has."""

import json
import re
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from typing import Literal

from pydantic import BaseModel

from llmgw.util.errors import BadInput, did_you_mean

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*")
_FRACTIONS = ("--gpu-memory-utilization", "--mem-fraction-static")
_FORM = "write flags and their values as a list, such as [--flag, value, --other-flag]"


class Flag(BaseModel):
    """Says which values one flag of an engine takes."""

    least: int = 1
    most: int | None = 1
    """How many values it takes. None is any number."""
    choices: list[str] | None = None
    number: Literal["int", "float"] | None = None
    is_json: bool = False


class _Table(BaseModel):
    """The content of an engine's flags.json."""

    version: str
    flags: dict[str, Flag]


class Flags:
    """Splits and checks a model's `args` for one engine.

    It has the flags of the default version, from the flags.json in its folder.

    `python -m tests.support.real_engines.flags` writes those files from the engines' own parsers.
    """

    def __init__(self, engine: str, *, argparse: bool) -> None:
        """With `argparse`, the engine also takes abbreviations and the form `--flag=value`."""
        self._engine, self._argparse = engine, argparse

    @cached_property
    def _table(self) -> _Table:
        return _Table.model_validate_json(
            files(f"llmgw.engines.{self._engine}").joinpath("flags.json").read_bytes()
        )

    def tidy(self, args: Sequence[str]) -> list[str]:
        """One item for each word, as the engine wants them. What cannot be split is left for `check`."""
        tidied = []
        for word in (word for item in args for word in split(item)):
            flag, equals, value = word.partition("=")
            if not _FLAG.fullmatch(flag):
                tidied.append(word)
                continue
            if flag not in self._table.flags and "." not in flag:
                flag = flag.replace("_", "-")
            tidied += [flag, value] if equals and not self._argparse else [flag + equals + value]
        return tidied

    def check(self, args: Sequence[str], versions: Collection[str]) -> None:
        """`versions` are those that could run it. Another version's flags are left for that version to judge."""
        known = {version.removeprefix("b") for version in versions} <= {self._table.version}
        _check_words(args)
        for name, values in parse(args):
            for value in values:
                _check_value(name, value)
            # vLLM takes `-O3` and `-O 3` before its parser sees them.
            if not known or re.fullmatch(r"-O\w*|-\w\d+", name):
                continue
            # It also sets one key of a flag's JSON with `--flag.key`.
            stem = name if name in self._table.flags else name.partition(".")[0].replace("_", "-")
            flag = self._find(stem)
            if stem == name:
                _check_values(name, flag, values)
            elif flag.number or flag.choices or flag.most == 0:
                raise BadInput(f"{stem} in `args` takes no JSON, so it has no keys; write [{stem}, VALUE]")

    def _find(self, name: str) -> Flag:
        flags = self._table.flags
        if name in flags:
            return flags[name]
        longer = [each for each in flags if each.startswith(name)] if self._argparse else []
        if len(longer) == 1:
            return flags[longer[0]]
        near = did_you_mean(name, longer or flags)
        raise BadInput(
            f"`args` has {name}, which is not a flag of {self._engine} {self._table.version}{near}"
        )


def split(item: str) -> list[str]:
    """An item that begins with a flag and holds more is a piece of a shell's command line."""
    line = re.sub(r"(?m)^\s*#.*$", "", item)
    line = re.sub(r"\\(\n|$)|(?<=\s)\\(?=\s)", " ", line).strip()
    if not (flag := _FLAG.match(line)):
        return [item]
    joint, rest = line[flag.end() :][:1], line[flag.end() + 1 :].strip()
    if _is_json(rest) or (joint == "=" and not re.search(r"""\s--?[A-Za-z]|^['"]""", rest)):
        return [line] if joint == "=" else [flag[0], rest]
    with suppress(ValueError):
        return shlex.split(line)
    return [item]


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False


def parse(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag as it is written, with the values that follow it. Every reader of `args` starts from this."""
    flags: list[tuple[str, list[str]]] = []
    for word in words:
        name, equals, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flags.append((name, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
    return flags


def _check_words(words: Sequence[str]) -> None:
    """Refuses a word that `parse` would take for a value, although it was meant as a flag."""
    for place, word in enumerate(words):
        name = word.partition("=")[0]
        if _FLAG.fullmatch(name):
            continue
        if re.match("[\u2010-\u2015\u2212]+-?[A-Za-z]", word):
            raise BadInput(
                f"{name[:60]} in `args` begins with a typographic dash; type two hyphens in its place"
            )
        if word.startswith("-") and "\xa0" in word:
            raise BadInput(
                f"{word.split()[0][:60]} in `args` is followed by a no-break space; type a plain one"
            )
        if word.startswith("--"):
            raise BadInput(
                f"{word.split()[0][:60]} in `args` is no flag, or its quotes do not match; {_FORM}"
            )
        if place == 0:
            raise BadInput(f"`args` must be flags, and llmgw adds the program and the model itself; {_FORM}")


def _check_value(name: str, value: str) -> None:
    if name in _FRACTIONS and not (_is_number(value, "float") and 0 < float(value) <= 1):
        raise BadInput(f"{name} in `args` takes a number above 0 and up to 1, such as 0.9")
    # A template begins with `{{`, `{%` or `{#`.
    if re.match(r"\{\s*[^{%#\s]", value):
        _check_json(name, value)


def _check_json(name: str, value: str) -> None:
    if not _is_json(value):
        raise BadInput(
            f"the value of {name} in `args` is not JSON; put it in single quotes, with plain double quotes "
            f"""inside, such as [{name}, '{{"key": "value"}}']"""
        )


def _check_values(name: str, flag: Flag, values: list[str]) -> None:
    """No value is quoted, since any may be a secret."""
    if flag.most == 0 and values:
        raise BadInput(f"{name} in `args` takes no value; write it alone, or leave it out")
    if len(values) < flag.least:
        raise BadInput(f"{name} in `args` needs a value as the next item, such as [{name}, VALUE]")
    if flag.most is not None and len(values) > flag.most:
        raise BadInput(
            f"{name} in `args` has {len(values)} values, and takes {flag.most}; quote a value that holds a space "
            "or a comma, and begin each flag with its dashes"
        )
    for value in values:
        if flag.choices and value not in flag.choices:
            listed = ", ".join(flag.choices[:40])
            raise BadInput(f"{name} in `args` takes one of {listed}{did_you_mean(value, flag.choices)}")
        # It reads a few bare values too, such as a number.
        if flag.is_json and "=" in value:
            _check_json(name, value)
        if flag.number and not _is_number(value, flag.number):
            kind = "a whole number, such as 8192" if flag.number == "int" else "a number, such as 0.9"
            raise BadInput(f"{name} in `args` takes {kind}")


def _is_number(text: str, kind: str) -> bool:
    try:
        int(text) if kind == "int" else float(text)
    except ValueError:
        return False
    return True
