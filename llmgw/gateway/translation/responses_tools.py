"""Offers a Responses request's tools to a chat, which knows only functions with plain names."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from llmgw.gateway.translation.responses_fields import (
    Json,
    Request,
    invalid,
    read,
    type_of,
    unsupported,
    without_nulls,
)

SEARCH = "tool_search"
"""The type of the tool with which a model asks the client for more tools, and its name in a chat."""

_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    SEARCH,
    "programmatic_tool_calling",
)
"""How the types of the tools that OpenAI itself runs begin. The model is not told of them."""
_LONGEST_NAME = 64
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}

Name = tuple[str | None, str]
"""A tool's namespace and name, as the client knows them."""
_Word = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class _Format(msgspec.Struct):
    """What a custom tool takes."""

    type: Literal["text", "grammar"]
    syntax: str = "lark"
    definition: str = ""


class _Tool(msgspec.Struct):
    """A tool that the client runs."""

    type: Literal["function", "custom", "tool_search"]
    name: _Word
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None


class _Group(msgspec.Struct):
    """An item that adds tools."""

    tools: list[Json]


class _Namespace(_Group):
    """A named group of tools."""

    name: _Word
    description: str | None = None


@dataclass(frozen=True, slots=True)
class Called:
    """The client's tool that a chat's function stands for."""

    name: str
    namespace: str | None
    type: str


class Tools:
    """Holds one request's tools, and maps their names to a chat's and back."""

    def __init__(self, request: Request) -> None:
        self._namespace_descriptions: dict[str | None, str | None] = {}
        self._tools = self._read_all(request.tools or [], "tools")
        # An item may declare a tool again, as two searches that find it do.
        if isinstance(request.input, list):
            for index, item in enumerate(request.input):
                if item.get("type") in ("additional_tools", "tool_search_output"):
                    added = read(item, _Group, f"input[{index}]").tools
                    self._tools.update(self._read_all(added, f"input[{index}].tools"))

        self._chat_names: dict[Name, str] = {}
        self._by_chat_name: dict[str, Name] = {}
        # A name outside any namespace stays as it is, so those are given out first.
        for namespace, name in sorted(self._tools, key=lambda each: each[0] is not None):
            self.chat_name(namespace, name)

    @property
    def names(self) -> list[Name]:
        return list(self._tools)

    def chat_name(self, namespace: str | None, name: str) -> str:
        """Also for an earlier call of a tool that the request no longer has."""
        key = (namespace or None, name)
        if key not in self._chat_names:
            candidate = _NOT_IN_A_NAME.sub("_", f"{namespace.rstrip('_')}__{name}") if namespace else name
            while candidate in self._by_chat_name or (namespace and len(candidate) > _LONGEST_NAME):
                digest = hashlib.sha256(repr((key, candidate)).encode()).hexdigest()[:8]
                candidate = f"{candidate[: _LONGEST_NAME - 9]}_{digest}"
            self._chat_names[key] = candidate
            self._by_chat_name[candidate] = key
        return self._chat_names[key]

    def chat_names_in(self, tools: list[Json], path: str) -> list[str]:
        return [self.chat_name(*key) for key in self._read_all(tools, path)]

    def called(self, chat_name: str) -> Called:
        """A name that the model made up goes to the client, which can tell the model so."""
        namespace, name = key = self._by_chat_name.get(chat_name, (None, chat_name))
        tool = self._tools.get(key)
        return Called(name, namespace, tool.type if tool else "function")

    def chat_tools(self, names: Iterable[Name]) -> list[Json]:
        """The first tool of a namespace carries its description."""
        unsaid = dict(self._namespace_descriptions)
        return [
            {"type": "function", "function": self._function(key, unsaid.pop(key[0], None))} for key in names
        ]

    def listed(self) -> list[Json]:
        """`tools`, as a response repeats it. The schema has room only for plain functions."""
        return [
            {
                "type": "function",
                "name": name,
                "description": tool.description,
                "parameters": tool.parameters,
                "strict": tool.strict,
            }
            for (namespace, name), tool in self._tools.items()
            if namespace is None and tool.type == "function"
        ]

    def _read_all(self, tools: list[Json], path: str) -> dict[Name, _Tool]:
        added: dict[Name, _Tool] = {}
        for index, fields in enumerate(tools):
            for namespace, member, where in self._members(fields, f"{path}[{index}]"):
                tool = read(member, _Tool, where)
                if (namespace, tool.name) in added:
                    raise invalid(f"{where}.name", f"two tools are named `{tool.name}`")
                added[namespace, tool.name] = tool
        return added

    def _members(self, tool: Json, path: str) -> list[tuple[str | None, Json, str]]:
        """The namespace, the fields and the path of each tool in one entry that the model can call."""
        kind = type_of(tool, path)
        if kind in ("function", "custom"):
            return [(None, tool, path)]
        if kind == SEARCH and tool.get("execution") == "client":
            return [(None, {**tool, "name": SEARCH}, path)]
        if kind == "namespace":
            group = read(tool, _Namespace, path)
            self._namespace_descriptions[group.name] = group.description
            return [(group.name, each, f"{path}.tools[{index}]") for index, each in enumerate(group.tools)]
        if kind.startswith(_HOSTED):
            return []
        raise unsupported(f"{path}.type", f"this model has no `{kind}` tool; declare it as a `function`")

    def _function(self, key: Name, preface: str | None) -> Json:
        tool = self._tools[key]
        paragraphs = [preface, tool.description]
        parameters = tool.parameters or {"type": "object", "properties": {}}
        if tool.type == "custom":
            paragraphs.append(_how_to_call(tool.format))
            parameters = _CUSTOM_PARAMETERS
        return without_nulls(
            name=self._chat_names[key],
            description="\n\n".join(filter(None, paragraphs)),
            parameters=parameters,
            strict=tool.strict or None,
        )


def _how_to_call(format: _Format | None) -> str:
    """No chat can hold one argument to a grammar, so the model is shown it."""
    sentence = "Put the tool's whole input, as plain text, in the `input` argument."
    if format is None or format.type == "text":
        return sentence
    return f"{sentence} That text must match this {format.syntax} grammar:\n{format.definition}"
