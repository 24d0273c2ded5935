"""Turns the items of a Responses request into a chat's messages."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from llmgw.gateway.translation.base import REASONING_FIELDS
from llmgw.gateway.translation.responses_content import chat_parts, is_text, text_of, text_part
from llmgw.gateway.translation.responses_fields import Json, invalid, read, type_of, unsupported
from llmgw.gateway.translation.responses_references import is_reference
from llmgw.gateway.translation.responses_tools import SEARCH, Tools
from llmgw.gateway.usage import UNREADABLE
from llmgw.relay.errors import ApiError


class _Message(msgspec.Struct):
    """An item that someone said."""

    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Json]


class _Reasoning(msgspec.Struct):
    """The reasoning of an earlier answer."""

    summary: list[Json] | None = None
    content: list[Json] | None = None


class _FunctionCall(msgspec.Struct):
    """An earlier call of a function."""

    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(msgspec.Struct):
    """An earlier call of a custom tool."""

    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _Output(msgspec.Struct):
    """What a function or a custom tool gave. One that no call asked for has only the tool's name."""

    output: str | list[Json]
    call_id: str | None = None
    name: str | None = None


class _Search(msgspec.Struct):
    """An earlier search for tools, or its result. A search that OpenAI ran has no `call_id`."""

    call_id: str | None = None
    arguments: Json | None = None
    tools: list[Json] = []


class _AgentMessage(msgspec.Struct):
    """What one of Codex's agents tells another."""

    content: list[Json]


class _Reference(msgspec.Struct):
    """The id of an earlier item, in place of that item."""

    id: str


@dataclass(slots=True)
class _Turn:
    """The assistant's items that follow each other, which a chat has as one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    reference: str | None = None
    """Where the request has only the id of one of its messages."""


class Conversation:
    """Builds a chat's messages from items, in order."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._messages: list[Json] = []
        self._turn = _Turn()
        self._call_ids: set[str] = set()
        self._turn_start = 0
        """The index of the user's last message."""
        self._tool_media: list[Json] = []
        """A chat's tool messages hold only text, so their images follow them, as the user's."""

    def add(self, item: Json, path: str) -> None:
        match type_of(item, path, "item_reference" if is_reference(item) else "message"):
            case "message":
                self._add_message(read(item, _Message, path), path)
            case "reasoning":
                self._add_reasoning(read(item, _Reasoning, path), path)
            case "function_call":
                call = read(item, _FunctionCall, path)
                self._add_call(call.call_id, call.namespace, call.name, _as_object(call.arguments))
            case "custom_tool_call":
                custom = read(item, _CustomCall, path)
                self._add_call(custom.call_id, custom.namespace, custom.name, _json({"input": custom.input}))
            case "function_call_output" | "custom_tool_call_output":
                self._add_output(read(item, _Output, path), path)
            case "tool_search_call":
                search = read(item, _Search, path)
                if search.call_id:
                    self._add_call(search.call_id, None, SEARCH, _json(search.arguments or {}))
            case "tool_search_output":
                self._add_found(read(item, _Search, path), path)
            case "agent_message":
                self._add_message(_Message("user", read(item, _AgentMessage, path).content), path)
            case "additional_tools":
                pass  # `Tools` has read it.
            case "web_search_call":
                pass  # It holds no results. The message after it says what was found.
            case "item_reference":
                self._add_reference(read(item, _Reference, path).id, path)
            case kind:
                raise unsupported(f"{path}.type", f"this model cannot read a `{kind}` item; leave it out")

    def messages(self) -> list[Json]:
        self._end_tool_outputs()
        self._end_turn()
        return self._messages

    def forget_earlier_reasoning(self) -> None:
        for message in self._messages[: self._turn_start]:
            for name in REASONING_FIELDS:
                message.pop(name, None)

    def _add_message(self, message: _Message, path: str) -> None:
        parts = chat_parts(message.content, f"{path}.content")
        if message.role != "user" and not all(map(is_text, parts)):
            raise unsupported(f"{path}.content", "only a `user` message can hold more than text")
        if message.role == "assistant":
            self._turn.texts.append(text_of(parts, ""))
            return
        self._end_tool_outputs()
        self._end_turn()
        if message.role == "user":
            self._turn_start = len(self._messages)
            self._add_user_parts(parts)
        else:
            self._messages.append({"role": "system", "content": text_of(parts)})

    def _add_user_parts(self, parts: list[Json]) -> None:
        self._messages.append(
            {"role": "user", "content": text_of(parts) if all(map(is_text, parts)) else parts}
        )

    def _add_reasoning(self, item: _Reasoning, path: str) -> None:
        if item.content:
            parts = chat_parts(item.content, f"{path}.content")
        else:
            parts = chat_parts(item.summary or [], f"{path}.summary")
        self._turn.reasoning.append(text_of(parts, "\n\n"))

    def _add_call(self, id: str, namespace: str | None, name: str, arguments: str) -> None:
        function = {"name": self._tools.chat_name(namespace, name), "arguments": arguments}
        self._turn.calls.append({"id": id, "type": "function", "function": function})
        self._call_ids.add(id)

    def _add_output(self, item: _Output, path: str) -> None:
        self._end_turn()
        parts = chat_parts(item.output, f"{path}.output")
        if item.call_id is None:
            if item.name is None:
                raise invalid(f"{path}.call_id", "an output needs the id of its call")
            self._end_tool_outputs()
            self._add_user_parts([text_part(f"From the tool {item.name}:"), *parts])
            return
        if item.call_id not in self._call_ids:
            problem = (
                f"no call before it has the id `{item.call_id}`; send the call too, since none is stored"
            )
            raise invalid(f"{path}.call_id", problem)
        if media := [part for part in parts if not is_text(part)]:
            self._tool_media += [text_part(f"From the tool call {item.call_id}:"), *media]
            parts.append(text_part("The rest of this result is in the next user message."))
        self._messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(parts)})

    def _add_found(self, search: _Search, path: str) -> None:
        if search.call_id:
            names = ", ".join(self._tools.chat_names_in(search.tools, f"{path}.tools"))
            text = f"You can now call these tools: {names}" if names else "No tool was found."
            self._add_output(_Output(text, search.call_id), path)

    def _add_reference(self, id: str, path: str) -> None:
        """No id carries its item. A model can go on without its reasoning, and without what it said beside a call."""
        if id.startswith("msg_"):
            self._turn.reference = path
        elif not id.startswith("rs_"):
            raise _not_stored(path)

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, _Turn()
        if turn.reference and not turn.calls:
            raise _not_stored(turn.reference)
        if not turn.texts and not turn.calls:
            return
        self._end_tool_outputs()
        message: Json = {"role": "assistant", "content": "\n\n".join(filter(None, turn.texts))}
        if reasoning := "\n\n".join(filter(None, turn.reasoning)):
            message.update(dict.fromkeys(REASONING_FIELDS, reasoning))
        if turn.calls:
            message["tool_calls"] = turn.calls
        self._messages.append(message)

    def _end_tool_outputs(self) -> None:
        if self._tool_media:
            self._add_user_parts(self._tool_media)
            self._tool_media = []


def _json(value: Json) -> str:
    return msgspec.json.encode(value).decode()


def _as_object(arguments: str) -> str:
    """Engines fail on an earlier call that is no JSON object, so one cut call would end a session for good."""
    if not arguments.strip():
        return "{}"
    try:
        msgspec.json.decode(arguments, type=Json)
    except UNREADABLE:
        return _json({"invalid_arguments": arguments})
    return arguments


def _not_stored(path: str) -> ApiError:
    problem = (
        "the gateway stores no answers, so send the item itself in place of an `item_reference`; "
        "in the Vercel AI SDK, set `providerOptions: { openai: { store: false } }`"
    )
    return unsupported(path, problem)
