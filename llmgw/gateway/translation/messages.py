"""Serves Anthropic's Messages API with a chat completion."""

import base64
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from llmgw.gateway.translation import messages_request, messages_schema
from llmgw.gateway.translation.base import Ending, Translation
from llmgw.gateway.translation.messages_history import SIGNATURE
from llmgw.gateway.usage import UNREADABLE
from llmgw.relay.errors import ApiError

PIECES_A_PING = 8
"""While pieces are held back or hidden, pings tell the client and any proxy that the stream lives."""

_Kind = Literal["thinking", "text"]
_decode_input = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(slots=True)
class _Prose:
    """A block of text or reasoning, as far as it has come."""

    kind: _Kind
    pieces: list[str] = field(default_factory=list)
    started: bool = False
    """The client knows of it. It does not while there is only white space, which models put around calls."""


@dataclass(slots=True)
class _Call:
    """A tool call that waits for the answer's end."""

    id: str
    name: str
    arguments: list[str] = field(default_factory=list)


class MessagesTranslation(Translation):
    """Turns a Messages request into a chat, and the chat's answer into a Message or its events.

    Clients complete the JSON of a cut call and run it, and a stream cannot take a block back. So calls are
    given at the end, whole: a cut one is left out, and one that is no JSON object fails the request.
    """

    def __init__(self, request: bytes, headers: Mapping[bytes, bytes] | None = None) -> None:
        super().__init__(request)
        asked = messages_schema.decode(request)
        self.chat = messages_request.to_chat(asked)
        self.prefilled = messages_request.is_prefilled(self.chat)
        self.engine_fields = messages_request.thinking_fields(asked, prefilled=self.prefilled)
        self.may_repeat_prefill = self.prefilled and not asked.stream
        self._must_call = self.chat.get("tool_choice") == "required"
        self._only_warms_cache = asked.max_tokens == 0
        self._shows_thinking = messages_request.wants_thinking(asked)
        self._omits_thought = asked.thinking is not None and asked.thinking.display == "omitted"
        self._id = f"msg_{secrets.token_hex(12)}"
        self._content: list[dict[str, Any]] = []
        self._prose: _Prose | None = None
        self._calls: list[_Call] = []
        self._text_after_calls: list[str] = []
        self._unsent_pieces = 0
        self._refused = False
        self._stop: dict[str, str | None] = {"stop_reason": None, "stop_sequence": None}
        self._usage: dict[str, Any] = {}

    def begin(self, prompt_tokens: int) -> None:
        self._usage = _usage(Ending("", prompt_tokens=prompt_tokens))
        self._emit({"type": "message_start", "message": self._message()})

    def reasoning(self, text: str) -> None:
        # After a prefill it is the answer: a parser that sees no end of reasoning takes all for that.
        if self.prefilled:
            repeated = text.strip() == self.chat["messages"][-1].get("reasoning", "").strip()
            if not (repeated and self.may_repeat_prefill):
                self.text(text)
        # A client that did not ask for thinking reads its text from the first block.
        elif self._shows_thinking:
            self._write("thinking", text)
        else:
            self._keep_alive()

    def text(self, text: str) -> None:
        if self.may_repeat_prefill:
            self.may_repeat_prefill = False
            text = _without_prefill(text, self.chat["messages"][-1]["content"])
        if not text:
            return
        # Anthropic gives no text with a demanded call, so clients read that from the first block.
        if self._must_call and not self._refused:
            self._keep_alive()
        elif self._calls:
            self._text_after_calls.append(text)
        else:
            self._write("text", text)

    def refusal(self, text: str) -> None:
        self._refused = True
        self.text(text)

    def call(self, id: str, name: str) -> None:
        self._close_prose()
        self._calls.append(_Call(id, name))

    def arguments(self, text: str) -> None:
        self._calls[-1].arguments.append(text)
        self._keep_alive()

    def end(self, ending: Ending) -> None:
        # An engine's parser may close the JSON of a cut call, and report `tool_calls`.
        used_all = ending.completion_tokens == self.chat.get("max_tokens")
        cut = ending.reason == "length" or self._only_warms_cache or (used_all and bool(self._calls))
        uses = self._tool_uses(last_is_cut=cut or ending.reason == "content_filter")
        reason = self._stop_reason(ending, cut=cut)
        if reason == "end_turn" and self._must_call:
            raise ApiError(
                502, "backend_failed", "the model called no tool, though `tool_choice` demands one"
            )
        if self._prose and self._prose.kind == "text" and not self._prose.started:
            self._start_prose(self._prose)
        self._close_prose()
        for use in uses:
            self._give_call(use)
        if self._text_after_calls:
            self._write("text", "".join(self._text_after_calls))
            self._close_prose()
        sequence = ending.stop_sequence if reason == "stop_sequence" else None
        self._stop = {"stop_reason": reason, "stop_sequence": sequence}
        self._usage = _usage(ending)
        self._emit({"type": "message_delta", "delta": self._stop, "usage": self._usage})
        self._emit({"type": "message_stop"})

    def fail(self, error: ApiError) -> None:
        self._events.append(b"event: error\ndata: %b\n\n" % error.anthropic_body())

    def whole(self) -> bytes:
        return msgspec.json.encode(self._message())

    def _message(self) -> dict[str, Any]:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.chat["model"]}
        return {**head, "content": self._content, **self._stop, "usage": self._usage}

    def _stop_reason(self, ending: Ending, *, cut: bool) -> str:
        if cut:
            return "max_tokens"
        if self._refused or ending.reason == "content_filter":
            return "refusal"
        if self._calls:
            return "tool_use"
        if ending.stop_sequence in self.chat.get("stop", ()):
            return "stop_sequence"
        return "end_turn"

    def _keep_alive(self) -> None:
        self._unsent_pieces += 1
        if self._unsent_pieces % PIECES_A_PING == 0:
            self._emit({"type": "ping"})

    def _write(self, kind: _Kind, text: str) -> None:
        if self._only_warms_cache:
            return
        if self._prose is None or self._prose.kind != kind:
            self._close_prose()
            self._prose = _Prose(kind)
        prose = self._prose
        prose.pieces.append(text)
        if prose.started:
            self._send_prose(kind, text)
        elif text.strip():
            self._start_prose(prose)
        else:
            self._keep_alive()

    def _start_prose(self, prose: _Prose) -> None:
        prose.started = True
        block = {"type": prose.kind, prose.kind: ""}
        if prose.kind == "thinking":
            block["signature"] = ""
        self._start_block(block)
        self._send_prose(prose.kind, "".join(prose.pieces))

    def _send_prose(self, kind: _Kind, text: str) -> None:
        if kind == "thinking" and self._omits_thought:
            self._keep_alive()
        else:
            self._delta({"type": f"{kind}_delta", kind: text})

    def _close_prose(self) -> None:
        prose, self._prose = self._prose, None
        if prose is None or not prose.started:
            return
        text = "".join(prose.pieces)
        if prose.kind == "text":
            self._stop_block({"type": "text", "text": text})
            return
        signature = SIGNATURE
        if self._omits_thought:
            text, signature = "", SIGNATURE + base64.b64encode(text.encode()).decode()
        self._delta({"type": "signature_delta", "signature": signature})
        self._stop_block({"type": "thinking", "thinking": text, "signature": signature})

    def _tool_uses(self, *, last_is_cut: bool) -> list[dict[str, Any]]:
        calls = self._calls[:-1] if last_is_cut else self._calls
        if not calls:
            return []
        if self.chat.get("parallel_tool_calls") is False:
            calls = calls[:1]
        # Some servers number calls from 0 in each answer, and clients need ids that are unique in a conversation.
        taken = {call["id"] for message in self.chat["messages"] for call in message.get("tool_calls", ())}
        uses = []
        for call in calls:
            id = f"toolu_{secrets.token_hex(12)}" if call.id in taken else call.id
            taken.add(id)
            uses.append({"type": "tool_use", "id": id, "name": call.name, "input": _input(call)})
        return uses

    def _give_call(self, use: dict[str, Any]) -> None:
        self._start_block(use | {"input": {}})
        self._delta({"type": "input_json_delta", "partial_json": msgspec.json.encode(use["input"]).decode()})
        self._stop_block(use)

    def _start_block(self, empty: dict[str, Any]) -> None:
        self._emit({"type": "content_block_start", "index": len(self._content), "content_block": empty})

    def _delta(self, delta: dict[str, str]) -> None:
        self._emit({"type": "content_block_delta", "index": len(self._content), "delta": delta})

    def _stop_block(self, block: dict[str, Any]) -> None:
        self._emit({"type": "content_block_stop", "index": len(self._content)})
        self._content.append(block)


def _without_prefill(text: str, prefill: str) -> str:
    """An engine's parser may have trimmed the prefill's start."""
    return text.removeprefix(prefill if text.startswith(prefill) else prefill.lstrip())


def _input(call: _Call) -> dict[str, Any]:
    """The error is a 502, which clients retry: the model's next attempt may be right."""
    if not call.name:
        raise ApiError(502, "backend_failed", "the model wrote a tool call without a name")
    try:
        arguments = _decode_input("".join(call.arguments).strip() or "{}")
        messages_schema.check_depth(arguments, "input")
    except (*UNREADABLE, ApiError):
        message = "the model wrote a tool call whose arguments are no JSON object"
        raise ApiError(502, "backend_failed", message) from None
    return arguments


def _usage(ending: Ending) -> dict[str, Any]:
    cached = min(ending.cached_tokens, ending.prompt_tokens)
    usage: dict[str, Any] = {
        "input_tokens": ending.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": ending.completion_tokens,
    }
    if ending.reasoning_tokens:
        usage["output_tokens_details"] = {"thinking_tokens": ending.reasoning_tokens}
    return usage
