"""Offers a Responses request's tools to a chat, which knows only functions with plain names."""

import hashlib
import re
from dataclasses import dataclass
from typing import Literal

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

_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
    "programmatic_tool_calling",
)
"""How the types of the tools that OpenAI itself runs begin. The model is not told of them."""
_LONGEST_NAME = 64
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")

Name = tuple[str | None, str]
"""A tool's namespace and name, as the client knows them."""


class _Format(msgspec.Struct):
    """What a custom tool takes."""

    type: Literal["text", "grammar"]
    syntax: str = "lark"
    definition: str = ""


class _Tool(msgspec.Struct):
    """A function or a custom tool."""

    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None


class _Namespace(msgspec.Struct):
    """A group of tools."""

    name: str
    tools: list[Json]
    description: str | None = None


class _Named(msgspec.Struct):
    """A tool that `tool_choice` names."""

    name: str
    namespace: str | None = None


class _Allowed(msgspec.Struct):
    """A `tool_choice` that narrows the tools."""

    tools: list[Json]
    mode: Literal["none", "auto", "required"] = "auto"


@dataclass(frozen=True, slots=True)
class Called:
    """The client's tool that a chat's function stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Tools:
    """Holds one request's tools, and maps their names to a chat's and back."""

    def __init__(self, request: Request) -> None:
        self._tools: dict[Name, _Tool] = {}
        self._namespace_descriptions: dict[str | None, str | None] = {}
        for index, tool in enumerate(request.tools or ()):
            self._add(tool, f"tools[{index}]")
        # A name outside any namespace stays as it is, so those are given out first.
        self._chat_names: dict[Name, str] = {}
        self._by_chat_name: dict[str, Name] = {}
        for namespace, name in sorted(self._tools, key=lambda each: each[0] is not None):
            self.chat_name(namespace, name)

        self._offered = list(self._tools)
        self.mode = "auto"
        self.parallel = request.parallel_tool_calls
        self.choice: str | Json = "auto"
        """`tool_choice`, as a response repeats it."""
        self._choose(request.tool_choice or "auto")
        if self.mode == "required" and not self._offered:
            raise invalid(
                "tool_choice", "it requires a call, but there is no function or custom tool to call"
            )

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

    def called(self, chat_name: str) -> Called:
        """A name that the model made up goes to the client, which can tell the model so."""
        key = self._by_chat_name.get(chat_name, (None, chat_name))
        tool = self._tools.get(key)
        return Called(key[1], key[0], is_custom=tool is not None and tool.type == "custom")

    def chat_fields(self) -> Json:
        if not self._offered:
            return {}
        tools = [{"type": "function", "function": self._function(key)} for key in self._offered]
        return without_nulls(tools=tools, tool_choice=self.mode, parallel_tool_calls=self.parallel)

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

    def _add(self, tool: Json, path: str) -> None:
        kind = type_of(tool, path)
        if kind in ("function", "custom"):
            self._add_callable(None, tool, path)
        elif kind == "namespace":
            namespace = read(tool, _Namespace, path)
            self._namespace_descriptions[namespace.name] = namespace.description
            for index, member in enumerate(namespace.tools):
                self._add_callable(namespace.name or None, member, f"{path}.tools[{index}]")
        elif not kind.startswith(_HOSTED):
            raise unsupported(f"{path}.type", f"this model has no `{kind}` tool; declare it as a `function`")

    def _add_callable(self, namespace: str | None, fields: Json, path: str) -> None:
        tool = read(fields, _Tool, path)
        if not tool.name:
            raise invalid(f"{path}.name", "a tool needs a name")
        if (namespace, tool.name) in self._tools:
            raise invalid(f"{path}.name", f"two tools are named `{tool.name}`")
        self._tools[namespace, tool.name] = tool

    def _choose(self, choice: str | Json) -> None:
        """llama.cpp reads only a string as `tool_choice`, so the other forms narrow the tools instead."""
        if isinstance(choice, str):
            self.mode = self.choice = choice
        elif type_of(choice, "tool_choice") == "allowed_tools":
            allowed = read(choice, _Allowed, "tool_choice")
            keys: set[Name] = set()
            for index, tool in enumerate(allowed.tools):
                keys.update(self._meant_by(tool, f"tool_choice.tools[{index}]"))
            self._offered = [key for key in self._tools if key in keys]
            self.mode = allowed.mode
            names = [{"type": "function", "name": name} for _, name in self._offered]
            self.choice = {"type": "allowed_tools", "mode": allowed.mode, "tools": names}
        else:
            self._offered = self._meant_by(choice, "tool_choice")
            if not self._offered:
                problem = f"this model has no `{choice['type']}` tool; choose a function or a custom tool"
                raise unsupported("tool_choice", problem)
            self.mode = self.choice = "required"
            self.parallel = False
            if choice["type"] == "function":
                self.choice = {"type": "function", "name": choice["name"]}

    def _meant_by(self, choice: Json, path: str) -> list[Name]:
        kind = type_of(choice, path)
        if kind not in ("function", "custom", "namespace"):
            return []
        named = read(choice, _Named, path)
        key = (named.namespace, named.name)
        if kind == "namespace":
            found = [each for each in self._tools if each[0] == named.name]
        elif key in self._tools:
            found = [key]
        elif named.namespace is None:
            found = [each for each in self._tools if named.name in (each[1], f"{each[0]}.{each[1]}")]
        else:
            found = []
        if not found:
            raise invalid(f"{path}.name", f"`tools` has no `{named.name}`")
        if kind != "namespace" and len(found) > 1:
            raise invalid(f"{path}.name", f"several namespaces have `{named.name}`; add `namespace`")
        return found

    def _function(self, key: Name) -> Json:
        tool = self._tools[key]
        paragraphs = [self._namespace_descriptions.get(key[0]), tool.description]
        parameters = tool.parameters or {"type": "object", "properties": {}}
        if tool.type == "custom":
            paragraphs.append(_how_to_call(tool.format))
            parameters = {
                "type": "object",
                "properties": {"input": {"type": "string"}},
                "required": ["input"],
                "additionalProperties": False,
            }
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
