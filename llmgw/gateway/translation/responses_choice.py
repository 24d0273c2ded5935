"""Reads `tool_choice`. llama.cpp takes only a string there, so the other forms narrow the tools instead."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import msgspec

from llmgw.gateway.translation.responses_fields import Json, Request, invalid, read, type_of, unsupported
from llmgw.gateway.translation.responses_tools import SEARCH, Name


class _Named(msgspec.Struct):
    """A tool or a namespace that `tool_choice` names."""

    name: str
    namespace: str | None = None


class _Allowed(msgspec.Struct):
    """A `tool_choice` that lists the tools to choose from."""

    tools: list[Json]
    mode: Literal["none", "auto", "required"] = "auto"


@dataclass(frozen=True, slots=True)
class Choice:
    """Which tools the model is offered, and how it may call them."""

    offered: list[Name]
    mode: str
    """`none`, `auto` or `required`."""
    parallel: bool | None
    shown: str | Json
    """`tool_choice`, as a response repeats it."""


class _Index:
    """Finds tools by any of the ways in which a choice can name them."""

    def __init__(self, names: list[Name]) -> None:
        self._names = set(names)
        self._namespaces = {namespace for namespace, _ in names}
        self._by_word: defaultdict[str, list[Name]] = defaultdict(list)
        for namespace, name in names:
            if namespace:
                self._by_word[name].append((namespace, name))
                self._by_word[f"{namespace}.{name}"].append((namespace, name))

    def find(self, choice: Json, path: str) -> Name | str | None:
        """One tool, a whole namespace, or None for a hosted tool."""
        kind = type_of(choice, path)
        if kind == SEARCH and (None, SEARCH) in self._names:
            return None, SEARCH
        if kind not in ("function", "custom", "namespace"):
            return None
        named = read(choice, _Named, path)
        if kind == "namespace":
            if named.name in self._namespaces:
                return named.name
        elif (named.namespace, named.name) in self._names:
            return named.namespace, named.name
        elif named.namespace is None and (found := self._by_word.get(named.name)):
            if len(found) > 1:
                raise invalid(f"{path}.name", f"several namespaces have `{named.name}`; add `namespace`")
            return found[0]
        raise invalid(f"{path}.name", f"`tools` has no `{named.name}`")


def read_choice(request: Request, names: list[Name]) -> Choice:
    asked = "auto" if request.tool_choice is None else request.tool_choice
    if isinstance(asked, str):
        choice = Choice(names, asked, request.parallel_tool_calls, asked)
    elif type_of(asked, "tool_choice") == "allowed_tools":
        choice = _some_of(names, read(asked, _Allowed, "tool_choice"), request.parallel_tool_calls)
    else:
        choice = _one_of(names, asked)
    if choice.mode == "required" and not choice.offered:
        raise invalid("tool_choice", "it requires a call, but there is no function or custom tool to call")
    return choice


def _some_of(names: list[Name], allowed: _Allowed, parallel: bool | None) -> Choice:
    index = _Index(names)
    meant = {index.find(tool, f"tool_choice.tools[{number}]") for number, tool in enumerate(allowed.tools)}
    offered = _among(names, meant)
    listed = [{"type": "function", "name": name} for _, name in offered]
    shown = {"type": "allowed_tools", "mode": allowed.mode, "tools": listed}
    return Choice(offered, allowed.mode, parallel, shown)


def _one_of(names: list[Name], asked: Json) -> Choice:
    meant = _Index(names).find(asked, "tool_choice")
    if meant is None:
        problem = f"this model has no `{asked['type']}` tool; choose a function or a custom tool"
        raise unsupported("tool_choice", problem)
    shown = {"type": "function", "name": asked["name"]} if asked["type"] == "function" else "required"
    return Choice(_among(names, {meant}), "required", False, shown)


def _among(names: list[Name], meant: set[Name | str | None]) -> list[Name]:
    return [key for key in names if key in meant or (key[0] is not None and key[0] in meant)]
