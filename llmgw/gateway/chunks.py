"""A stream of chat or completion chunks, which may come from one backend after another."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from llmgw.gateway.body import Body
from llmgw.gateway.chunk_shape import Shape, shape_of
from llmgw.gateway.events import Events, data_of
from llmgw.gateway.streams import Stream, reported
from llmgw.gateway.usage import FLAT_OBJECT, UNREADABLE, Usage
from llmgw.gateway.validity import GIVEN_UP, parse_leniently
from llmgw.relay.errors import ApiError

MAX_TEXT = 4 * 2**20
"""Of an answer, kept so that another replica can continue it."""

_QUOTE = ord('"')
_IDENTITY = ("id", "object", "created", "model", "system_fingerprint")
_USAGE = re.compile(rb', ?"usage": ?' + FLAT_OBJECT)
_TIMINGS = re.compile(rb', ?"timings": ?' + FLAT_OBJECT)


class _Delta(msgspec.Struct, gc=False):
    """What a chunk adds to a chat's answer."""

    content: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    refusal: Any = None
    audio: Any = None


class _Choice(msgspec.Struct, gc=False):
    """One choice's part of a chunk."""

    delta: _Delta | None = None
    text: str | None = None
    finish_reason: Any = None


class _Timings(msgspec.Struct, gc=False):
    """llama.cpp's counts."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Chunk(msgspec.Struct, gc=False):
    """The fields of a chunk that the gateway reads."""

    choices: list[_Choice] | None = None
    usage: Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class ChunkStream(Stream):
    """Reads the stream of a chat or a completion. It keeps the text, so that another backend can continue it."""

    __slots__ = (
        "_before",
        "_events_before",
        "_first",
        "_overlap",
        "_resumed",
        "_shape",
        "_text",
        "_told_usage",
        "_uncounted",
        "_wants_running",
        "_wants_timings",
        "_wants_usage",
        "finishes",
        "unsafe",
        "usage_per_chunk",
    )

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._wants_usage, self._wants_running, self._wants_timings = body.wants
        self.usage_per_chunk = False
        """Whether the present backend was asked for usage in every chunk."""
        self._text = bytearray()
        """As in a JSON string."""
        self._shape: Shape | None = None
        """Of the last chunk, if that added text and nothing else."""
        self._uncounted = b""
        """The last event that `pass_on` has cut the counts out of."""
        self.unsafe = ""
        """Why the text so far is not all that another replica would need."""
        self.finishes = 0
        self._first = b""
        self._resumed = self._told_usage = False
        self._before = 0
        """The tokens that earlier backends gave."""
        self._events_before = 0
        self._overlap = ""

    def resume(self, overlap: str) -> None:
        """What follows is another backend's. It may begin by repeating `overlap`."""
        self._events, self._shape = Events(), None
        self._resumed, self._overlap, self._before = True, overlap, self.completion
        self.error, self.flowing, self._events_before = None, False, self.event_count

    def pass_on(self, data: bytes) -> bytes:
        """What the client gets, if `data` is one chunk of the known shape. Otherwise empty, and `feed` must read it."""
        if (shape := self._shape) is None:
            return b""
        passed, counts = data, shape.counts
        if counts:
            passed, _, rest = data.rpartition(counts)
            passed += b"}\n\n"
            if rest.count(b"\n") != 2 or not rest.endswith(b"}}\n\n"):
                return b""
        token = passed.removeprefix(shape.head).removesuffix(shape.tail)
        if not token or len(token) + shape.size != len(passed) or _QUOTE in token:
            return b""
        if len(self._text) >= MAX_TEXT:
            return b""
        if counts:
            self._uncounted = data
        self._text += token
        self.completion += 1
        self.event_count += 1
        return passed

    def feed(self, data: bytes) -> bytes:
        self._shape = None
        passed = super().feed(data)
        if self._events.is_within_one:
            self._shape = None
        return passed

    def catch_up(self) -> None:
        event, self._uncounted = self._uncounted.rstrip(), b""
        with suppress(*UNREADABLE):
            if payload := data_of(event):
                self._count(event, payload, _decode(payload), last=False)

    @property
    def text(self) -> str | None:
        """The answer so far. None if the backend's chunks did not hold valid text."""
        try:
            return msgspec.json.decode(b'"%b"' % bytes(self._text), type=str)
        except UNREADABLE:
            return None

    def _read(self, event: bytes, payload: bytes) -> bytes:
        self._shape = None
        if payload == b"[DONE]":
            if self.event_count == self._events_before:
                self.error = reported("its stream was empty")
                return b""
            self.outcome = "ok"
            return event
        try:
            chunk = _decode(payload)
        except UNREADABLE:
            if self._is_broken(event, payload):
                return b""
            self.event_count += 1
            self.unsafe, self.flowing = "it holds a chunk that is not plain text", True
            self.completion += 1
            return event
        self.event_count += 1
        if chunk.error or chunk.object == "error":
            self.error = reported(chunk.error or parse_leniently(payload))
            return b""
        if not self._first:
            self._first = payload
        last = not chunk.choices
        repeated, added = 0, None
        for choice in chunk.choices or ():
            if choice.finish_reason in GIVEN_UP:
                self.error = reported("its engine gave the request up")
                return b""
            text = choice.text
            if (delta := choice.delta) is not None:
                text = delta.content
                if delta.tool_calls or delta.function_call:
                    self._more_than_text("a tool call is under way")
                elif delta.reasoning_content or delta.reasoning or delta.refusal or delta.audio:
                    self._more_than_text("it holds reasoning, audio or a refusal")
                    added = delta.reasoning_content or delta.reasoning
            if text:
                self.completion += 1
                self.flowing = True
                if self._overlap:
                    repeated = max(n for n in range(len(text) + 1) if self._overlap.startswith(text[:n]))
                    self._overlap = self._overlap[repeated:] if repeated == len(text) else ""
                    text = text[repeated:]
                added = text
                if len(self._text) < MAX_TEXT:
                    self._text += msgspec.json.encode(text)[1:-1]
                else:
                    self.unsafe = f"it is longer than {MAX_TEXT >> 20} MiB"
            if choice.finish_reason:
                self.finishes += 1
                last = True
        passed = event
        if chunk.usage is not None or chunk.timings is not None:
            passed, self._uncounted = self._count(event, payload, chunk, last), b""
        if self._resumed:
            return passed and self._as_first(passed, repeated)
        if isinstance(added, str) and not last:
            self._shape = shape_of(event, passed, added)
        return passed

    def _more_than_text(self, why: str) -> None:
        self.unsafe, self.flowing = why, True
        self.completion += 1

    def _count(self, event: bytes, payload: bytes, chunk: _Chunk, last: bool) -> bytes:
        """Notes the counts, and hides those that only the gateway asked for."""
        usage, timings = chunk.usage, chunk.timings
        if usage is not None:
            prompt, completion = usage.prompt, usage.completion
            if last:
                self.cached = usage.cached or self.cached
        elif timings is not None:
            prompt, completion = timings.cache_n + timings.prompt_n, timings.predicted_n
            self.cached = timings.cache_n
        if prompt and not (self._before and self.prompt):
            # A later backend's prompt holds the earlier ones' answer.
            self.prompt = max(prompt - self._before, 1)
        # With several choices, a running count is only one choice's.
        if (last and usage and completion) or self._before + completion > self.completion:
            self.completion = self._before + completion
        if timings is not None and not self._wants_timings and (self._resumed or not last):
            payload = _without(payload, "timings", _TIMINGS)
            event = b"data: " + payload
        if usage is None:
            return event
        if not chunk.choices:
            self._told_usage = True
            return event if self._wants_usage else b""
        if self._wants_running or (self._wants_usage and not self.usage_per_chunk):
            if last and not self.usage_per_chunk:
                self._told_usage = True
            return event
        return b"data: " + _without(payload, "usage", _USAGE)

    def _as_first(self, event: bytes, repeated: int) -> bytes:
        """A later backend's chunk, as the first one would have sent it."""
        chunk = msgspec.json.decode(data_of(event))
        chunk |= self._identity(chunk)
        if usage := chunk.get("usage"):
            usage |= self._usage()
            details = usage.get("prompt_tokens_details")
            if isinstance(details, dict) and isinstance(details.get("cached_tokens"), int):
                details["cached_tokens"] = min(details["cached_tokens"], self.prompt)
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta")
            holder, name = (choice, "text") if delta is None else (delta, "content")
            # Only the first choice is sure to have had its role.
            if not choice.get("index"):
                holder.pop("role", None)
            if repeated:
                holder[name] = holder[name][repeated:]
            empty = delta is not None and not (any(delta.values()) or choice.get("finish_reason") or usage)
            if empty and len(chunk["choices"]) == 1:
                return b""
        return b"data: " + msgspec.json.encode(chunk)

    def _identity(self, like: dict[str, Any] | None = None) -> dict[str, Any]:
        first = msgspec.json.decode(self._first or b"{}", type=dict[str, msgspec.Raw])
        return {name: first[name] for name in _IDENTITY if name in first and (like is None or name in like)}

    def _usage(self) -> dict[str, int]:
        total = self.prompt + self.completion
        return {"prompt_tokens": self.prompt, "completion_tokens": self.completion, "total_tokens": total}

    def ending(self, last_choice: dict[str, Any] | None = None) -> bytes:
        """What a backend that died after the last token had yet to send."""
        chunks: list[dict[str, Any]] = [{"choices": [last_choice]}] if last_choice else []
        if self._wants_usage and not self._told_usage:
            chunks.append({"choices": [], "usage": self._usage()})
        events = [b"data: %b\n\n" % msgspec.json.encode(self._identity() | chunk) for chunk in chunks]
        return b"".join([*events, b"data: [DONE]\n\n"])

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % error.openai_body()


def _without(payload: bytes, name: str, pattern: re.Pattern[bytes]) -> bytes:
    # Cutting it out of the text is several times cheaper, and engines write it in a way that allows that.
    if 10 not in payload and (found := pattern.search(payload)) and payload.count(name.encode()) == 1:
        return payload[: found.start()] + payload[found.end() :]
    fields = msgspec.json.decode(payload.replace(b"\n", b" "), type=dict[str, msgspec.Raw])
    del fields[name]
    return msgspec.json.encode(fields)
