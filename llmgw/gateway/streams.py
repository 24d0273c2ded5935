"""Reads a stream as it passes: its usage, its end, and its errors."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from llmgw.gateway import refusals
from llmgw.gateway.body import Body
from llmgw.gateway.events import Events, data_of
from llmgw.gateway.usage import UNREADABLE, Usage, is_json
from llmgw.gateway.validity import NoAnswer, parse_leniently
from llmgw.proto.traffic import Outcome
from llmgw.relay.errors import ApiError


class Stream(ABC):
    """Turns a backend's bytes into the client's events, and counts their tokens. Each API has a subclass."""

    __slots__ = ("_events", "cached", "completion", "error", "event_count", "flowing", "outcome", "prompt")

    def __init__(self, body: Body) -> None:
        self._events = Events()
        self.prompt = self.completion = self.cached = 0
        self.event_count = 0
        """Leaves out those that only keep the connection alive: a hung engine sends them too."""
        self.flowing = False
        """Whether the present backend has given a token."""
        self.outcome: Outcome | None = None
        """Set by its last event, which may itself tell the client of a failure."""
        self.error: ApiError | None = None
        """What the backend reported in an event. That event and those after it are not passed on."""

    def feed(self, data: bytes) -> bytes:
        """What the client gets for `data`. Raises `Broken`."""
        passed = []
        for event in self._events.feed(data):
            if payload := data_of(event):
                event = self._read(event, payload)
            elif not self.event_count:
                # A comment would begin the answer, and no other backend could then take the request.
                continue
            if event:
                passed.append(event)
            if self.outcome or self.error:
                break
        if not passed:
            return b""
        return passed[0] + b"\n\n" if len(passed) == 1 else b"\n\n".join(passed) + b"\n\n"

    def pass_on(self, data: bytes) -> bytes:
        """A cheaper `feed`, for what a stream can pass on unparsed. Empty if `data` needs `feed`."""
        return b""

    def catch_up(self) -> None:  # noqa: B027
        """Reads the counts that `pass_on` has skipped. Call it before they are used."""

    def rest(self) -> bytes:
        """At the body's tidy end: a last event that lacks only its blank line."""
        payload = data_of(bytes(self._events.held))
        return self.feed(b"\n\n") if payload == b"[DONE]" or is_json(payload) else b""

    def _is_broken(self, event: bytes, payload: bytes) -> bool:
        """Whether no client could read an event either. If so, it is the stream's error, unless it is a ping."""
        if event.startswith(b"event: ping"):
            return True
        try:
            if not isinstance(parse_leniently(payload), dict):
                self.error = reported("it sent an event that is no JSON object")
        except NoAnswer as error:
            self.error = reported(str(error))
        return self.error is not None

    @abstractmethod
    def _read(self, event: bytes, payload: bytes) -> bytes:
        """The event as the client gets it. Empty leaves it out."""

    @abstractmethod
    def error_event(self, error: ApiError) -> bytes: ...


def reported(error: Any) -> ApiError:
    """From the `error` of an event. Engines give its status as the code."""
    fields = error if isinstance(error, dict) else {"message": error}
    if mistake := refusals.explain(fields):
        return mistake
    code, message = fields.get("code"), str(fields.get("message"))[:2000]
    if isinstance(code, int) and 400 <= code < 500 and code not in refusals.BACKENDS_OWN:
        return ApiError(code, "backend_error", message)
    if fields.get("type") == "invalid_request_error":
        return ApiError(400, "backend_error", message)
    return ApiError(502, "backend_failed", message)


class _WithUsage(msgspec.Struct, gc=False):
    """A response or a message inside an event."""

    usage: Usage | None = None


class _TypedEvent(msgspec.Struct, gc=False):
    """The fields of a Responses or Messages event that the gateway reads."""

    type: str = ""
    sequence_number: int | None = None
    usage: Usage | None = None
    response: _WithUsage | None = None
    message: _WithUsage | str | None = None
    code: Any = None
    error: Any = None


_typed = msgspec.json.Decoder(_TypedEvent)


class _TypedStream(Stream):
    """Reads a stream whose events say what they are, and always give the usage."""

    __slots__ = ("_number",)
    LAST: tuple[str, ...]

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._number = -1

    def _read(self, event: bytes, payload: bytes) -> bytes:
        try:
            fields = _typed.decode(payload)
        except UNREADABLE:
            if self._is_broken(event, payload):
                return b""
            self.event_count += 1
            return event
        kind = fields.type
        if kind in ("ping", "keepalive"):
            return event if self.event_count else b""
        if fields.error or kind == "error" or (not kind and isinstance(fields.message, str)):
            self.error = reported(fields.error or {"code": fields.code, "message": fields.message})
            return b""
        if kind.endswith("_error"):
            # llama.cpp's Messages stream gives the error's fields with nothing round them.
            self.error = reported({"code": fields.code, "message": fields.message, "type": kind})
            return b""
        self.event_count += 1
        self._number = self._number + 1 if fields.sequence_number is None else fields.sequence_number
        if kind == "content_block_delta" or kind.endswith(".delta"):
            self.completion += 1
            self.flowing = True
        holder = fields.response or fields.message
        usage = holder.usage if isinstance(holder, _WithUsage) else fields.usage
        if usage:
            self.prompt = max(usage.prompt, self.prompt)
            self.cached = max(usage.cached, self.cached)
            if kind != "message_start":
                self.completion = usage.completion or self.completion
        if kind in self.LAST:
            self.outcome = "failed" if kind == "response.failed" else "ok"
        return event


class ResponsesStream(_TypedStream):
    """Reads a stream of OpenAI's Responses API."""

    __slots__ = ()
    LAST = ("response.completed", "response.incomplete", "response.failed")

    def error_event(self, error: ApiError) -> bytes:
        fields = {"code": error.code, "message": str(error), "param": error.param}
        # The API's event is flat, but the official client raises only on one that has `error`.
        event = {"type": "error", "sequence_number": self._number + 1, **fields}
        event |= msgspec.json.decode(error.openai_body())
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event)


class MessagesStream(_TypedStream):
    """Reads a stream of Anthropic's Messages API."""

    __slots__ = ()
    LAST = ("message_stop",)

    def error_event(self, error: ApiError) -> bytes:
        return b"event: error\ndata: %b\n\n" % error.anthropic_body()
