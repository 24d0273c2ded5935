"""Reads a chat's answer, whole or in chunks, and tells a translation its parts in order."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec

from llmgw.gateway.events import data_of
from llmgw.gateway.translation.base import Ending, Translation
from llmgw.gateway.usage import UNREADABLE, Usage
from llmgw.relay.errors import ApiError


class _Function(msgspec.Struct, gc=False):
    """A tool call's name and arguments, or a piece of them."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCall(msgspec.Struct, gc=False):
    """A tool call, or a piece of one."""

    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct, gc=False):
    """The assistant's message, or what a chunk adds to it."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct, gc=False):
    """The one choice of an answer or a chunk."""

    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    stop_reason: Any = None
    """vLLM's name for the stop sequence or token that ended it."""
    matched_stop: Any = None
    """SGLang's."""


class _Chunk(msgspec.Struct, gc=False):
    """A whole answer, or a chunk of one."""

    choices: list[_Choice] | None = None
    usage: Usage | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


@dataclass(slots=True)
class _Call:
    """A tool call as far as it has come."""

    index: int | None
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    """The pieces that the translation has yet to get."""


class Reader:
    """Passes the first tool call on as it comes. What follows waits for the end, since calls may be interleaved."""

    def __init__(self, translation: Translation) -> None:
        self._translation = translation
        self._begun = self._first_call_told = False
        self._calls: list[_Call] = []
        self._later_text: list[str] = []
        self._last = _Choice()
        self._usage = Usage()

    def whole(self, answer: bytes, prompt_estimate: int) -> bytes:
        self._read(answer)
        self._end(prompt_estimate, 0)
        return self._translation.whole()

    def events(self, data: bytes, prompt: int, completion: int) -> bytes:
        """`data` is whole events of a chat's stream. The counts are for a backend that gives no usage."""
        for event in data.split(b"\n\n"):
            payload = data_of(event)
            if payload == b"[DONE]":
                self._end(prompt, completion)
            elif payload:
                self._read(payload, prompt)
        return self._translation.take_events()

    def error_event(self, error: ApiError) -> bytes:
        self._begin()
        self._translation.fail(error)
        return self._translation.take_events()

    def _begin(self, prompt_tokens: int = 0) -> None:
        if not self._begun:
            self._begun = True
            self._translation.begin(prompt_tokens)

    def _read(self, payload: bytes, prompt: int = 0) -> None:
        try:
            chunk = _decode(payload)
        except UNREADABLE:
            raise ApiError(502, "backend_failed", "the backend's answer is no chat completion") from None
        self._usage = chunk.usage or self._usage
        self._begin(self._usage.prompt or prompt)
        for choice in chunk.choices or ():
            if message := choice.delta or choice.message:
                self._read_message(message, is_whole=choice.delta is None)
            if choice.finish_reason:
                self._last = choice

    def _read_message(self, message: _Message, *, is_whole: bool) -> None:
        translation = self._translation
        if self._calls:
            self._later_text.append(message.content or "")
        else:
            if thought := message.reasoning_content or message.reasoning:
                translation.reasoning(thought)
            if message.content:
                translation.text(message.content)
            if message.refusal:
                translation.refusal(message.refusal)
        for piece in message.tool_calls or ():
            self._read_call(piece, is_whole=is_whole)
        # Its name is whole once its arguments begin.
        if self._calls and self._calls[0].arguments:
            self._tell(self._calls[0])

    def _read_call(self, piece: _ToolCall, *, is_whole: bool) -> None:
        # Some servers give no index, or the same one to every call. A new id is a new call.
        call = next((each for each in reversed(self._calls) if each.index == piece.index), None)
        function = piece.function or _Function()
        if call is None or is_whole or (piece.id and function.name and piece.id != call.id):
            call = _Call(piece.index, piece.id or f"call_{secrets.token_hex(12)}")
            self._calls.append(call)
        if function.name and function.name != call.name:
            call.name += function.name
        if isinstance(function.arguments, dict):
            call.arguments.append(msgspec.json.encode(function.arguments).decode())
        elif function.arguments:
            call.arguments.append(function.arguments)

    def _tell(self, call: _Call) -> None:
        if call is not self._calls[0] or not self._first_call_told:
            self._first_call_told = True
            self._translation.call(call.id, call.name)
        if call.arguments:
            self._translation.arguments("".join(call.arguments))
            call.arguments.clear()

    def _end(self, prompt: int, completion: int) -> None:
        self._begin()
        for call in self._calls:
            self._tell(call)
        if (text := "".join(self._later_text)).strip():
            self._translation.text(text)
        last, usage = self._last, self._usage
        stop = last.stop_reason or last.matched_stop
        reason = last.finish_reason or "stop"
        ending = Ending(
            # vLLM says `stop` after a call that was asked for by name.
            reason="tool_calls" if self._calls and reason == "stop" else reason,
            stop_sequence=stop if isinstance(stop, str) else None,
            prompt_tokens=usage.prompt or prompt,
            cached_tokens=usage.cached,
            completion_tokens=usage.completion or completion,
            reasoning_tokens=usage.reasoning,
        )
        self._translation.end(ending)
