"""A request's JSON. Only its model, its prompt and how it streams are read; it reaches the backend as it came."""

import codecs
import re
from array import array
from collections.abc import Sequence
from itertools import accumulate, count
from typing import Any

import msgspec

from llmgw.gateway.dialects import Dialect
from llmgw.gateway.scan import NOT_STRUCTURE, contains
from llmgw.relay.errors import ApiError

MAX_DEPTH = 128
"""Engines parse recursively, and a deep enough document overflows their stack."""
SLICE = 256 * 1024
MAX_FIELDS = 65_536
"""Of a body and its `stream_options` together. Rewriting millions would stop every stream for seconds."""

MAX_VALUES = 200_000
"""Of a body that has to be decoded whole, as for a translation."""

_NOTHING = msgspec.Raw(b"")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_MARKS = rb'"cache_control"\s*:\s*\{[^{}]*\}'
_NOT_IN_THE_PROMPT = re.compile(rb',\s*%b|%b\s*,\s*|x-anthropic-billing-header:[^"\\]*' % (_MARKS, _MARKS))
"""Claude Code changes the billing block on each request, and moves its marks for Anthropic's cache."""
_BEFORE_NO_VALUE = bytes(byte for byte in range(256) if byte not in b'[{,"')


class _StreamOptions(msgspec.Struct, gc=False):
    """What the client asks of a stream's usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Envelope(msgspec.Struct, gc=False):
    """The fields of a request that the gateway reads."""

    model: str
    # Views into the body, which cost no more than skipping them.
    messages: msgspec.Raw = _NOTHING
    prompt: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    tools: msgspec.Raw = _NOTHING
    tool_choice: msgspec.Raw = _NOTHING
    prompt_cache_key: msgspec.Raw = _NOTHING
    previous_response_id: msgspec.Raw = _NOTHING
    thread: msgspec.Raw = _NOTHING
    system: msgspec.Raw = _NOTHING
    instructions: msgspec.Raw = _NOTHING
    query: msgspec.Raw = _NOTHING
    documents: msgspec.Raw = _NOTHING
    n: msgspec.Raw = _NOTHING
    n_cmpl: msgspec.Raw = _NOTHING
    best_of: msgspec.Raw = _NOTHING
    max_tokens: msgspec.Raw = _NOTHING
    max_completion_tokens: msgspec.Raw = _NOTHING
    max_output_tokens: msgspec.Raw = _NOTHING
    encoding_format: str | None = None
    # Strictly typed: an engine would take "true" or 1 for a stream too, and its usage would go uncounted.
    stream: bool | None = None
    stream_options: _StreamOptions | msgspec.UnsetType | None = msgspec.UNSET
    timings_per_token: bool | msgspec.UnsetType | None = msgspec.UNSET


_envelope = msgspec.json.Decoder(_Envelope)
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Body:
    """Reads a request's JSON once, and writes the variants of it that backends get."""

    __slots__ = ("asked", "content", "estimate", "has_no_links", "model", "stream")

    def __init__(self, content: bytes) -> None:
        self.asked = asked = _envelope.decode(content)
        if asked.encoding_format in ("bytes", "bytes_only"):
            # vLLM would answer with bare numbers, in which neither a cut nor the usage can be seen.
            message = "the gateway relays only JSON; use `base64` or `float`"
            raise ApiError(400, "invalid_request", message, param="encoding_format")
        self.content = content
        self.model = asked.model
        self.stream = bool(asked.stream)
        self.estimate: tuple[int, int] | None = None
        """Kept by `held_tokens`."""
        self.has_no_links = False
        """Set by `media.refusal`, so that a retry does not search again."""

    @property
    def wants(self) -> tuple[bool, bool, bool]:
        """Whether the client asked for usage at the end, usage in every chunk, and timings in every chunk."""
        options, timings = self.asked.stream_options, bool(self.asked.timings_per_token)
        if options and options.include_usage:
            return True, bool(options.continuous_usage_stats), timings
        return False, False, timings

    @property
    def prompt_parts(self) -> tuple[msgspec.Raw, ...]:
        asked = self.asked
        preamble = asked.tools, asked.system, asked.instructions
        return *preamble, asked.messages, asked.prompt, asked.input, asked.query, asked.documents

    def prompt(self, most: int) -> tuple[bytes, int]:
        """The start of the prompt's JSON, in the order that an engine reads it, and where the conversation starts."""
        asked = self.asked
        said = asked.messages or asked.prompt or asked.input
        parts: Sequence[Any] = (asked.tools, asked.system, asked.instructions, said)
        if len(self.content) <= most:
            text = b"".join(parts)
        else:
            text = b"".join([memoryview(part)[:most] for part in parts])[:most]
        if contains(text, b"cache_control") or (asked.system and contains(text, b"x-anthropic-billing")):
            parts = [_NOT_IN_THE_PROMPT.sub(b"", memoryview(part)[: 2 * most]) for part in parts]
            text = b"".join(parts)[:most]
        return text, len(parts[0]) + len(parts[1]) + len(parts[2])

    def fields(self) -> dict[str, msgspec.Raw]:
        return _fields.decode(self.content)

    def refuse_if_too_complex(self) -> None:
        """Decoding millions of values would stop every stream for seconds."""
        if len(self.content) > MAX_VALUES and has_more_values(self.content, MAX_VALUES):
            raise ApiError(400, "invalid_request", f"the request body has more than {MAX_VALUES:,} values")

    def messages(self) -> list[dict[str, Any]]:
        """Empty unless they are a list of objects. The engine then says what is wrong."""
        self.refuse_if_too_complex()
        try:
            return msgspec.json.decode(self.asked.messages, type=list[dict[str, Any]])
        except msgspec.DecodeError:
            return []

    def with_fields(self, more: dict[str, Any]) -> "Body":
        return Body(msgspec.json.encode({**self.fields(), **more})) if more else self

    def without(self, name: str) -> "Body":
        return Body(msgspec.json.encode({key: value for key, value in self.fields().items() if key != name}))

    def for_model(self, model: str) -> bytes:
        return self.content if model == self.model else msgspec.json.encode({**self.fields(), "model": model})

    def with_usage(self, model: str, dialect: Dialect) -> bytes:
        """For a stream of chunks, which gives its usage only when it is asked to."""
        asked = self.asked
        if model == self.model and asked.stream_options is asked.timings_per_token is msgspec.UNSET:
            return self.content.rstrip()[:-1] + dialect.counting_tail
        fields, more = self.fields(), dialect.counting
        options = _fields.decode(fields["stream_options"]) if asked.stream_options else {}
        return msgspec.json.encode(
            {**fields, **more, "model": model, "stream_options": options | more["stream_options"]}
        )


def parse_body(content: bytes) -> Body:
    """Megabytes of brackets take a second to measure, so a body over `SLICE` belongs in a thread."""
    content = content.removeprefix(codecs.BOM_UTF8)
    if deeper_than(content, MAX_DEPTH):
        raise ApiError(400, "invalid_json", f"the request body is nested more than {MAX_DEPTH} levels deep")
    try:
        if not content.isascii():
            # msgspec does not check the strings that it skips.
            content.decode()
        if len(content) > SLICE:
            _check_fields(content)
        return Body(content)
    except UnicodeDecodeError as error:
        raise ApiError(400, "invalid_json", f"the request body is not UTF-8 at byte {error.start}") from None
    except msgspec.ValidationError as error:
        if "`$." in str(error) and "`$.model`" not in str(error):
            raise ApiError(400, "invalid_request", f"a field has the wrong type: {error}") from None
        message = f"the request body must be a JSON object whose `model` is a string: {error}"
        raise ApiError(400, "invalid_request", message, param="model") from None
    except msgspec.DecodeError as error:
        raise ApiError(400, "invalid_json", f"the request body is not valid JSON: {error}") from None


class _Name:
    """Makes the decoder hand over each field's name, so that it can be stopped before it has built them all."""


def _check_fields(content: bytes) -> None:
    """A body no longer than `SLICE` has no room for too many."""
    counted = count(1)

    def name(_: type, text: str) -> _Name:
        if next(counted) > MAX_FIELDS:
            raise ApiError(400, "invalid_request", f"the request body has more than {MAX_FIELDS:,} fields")
        return _Name()

    msgspec.json.decode(content, type=dict[_Name, msgspec.Raw], dec_hook=name)
    msgspec.json.decode(content, type=_OptionNames, dec_hook=name)


class _OptionNames(msgspec.Struct):
    """Makes the decoder hand over the names inside `stream_options` too."""

    stream_options: dict[_Name, msgspec.Raw] | None = None


def _without_escapes(content: bytes) -> bytes:
    """Each quote that is left opens or closes a string."""
    if not contains(content, b'\\"'):
        return content
    if contains(content, b'\\\\"'):
        content = content.replace(b"\\\\", b"")
    return content.replace(b'\\"', b"")


def has_more_values(content: bytes, limit: int) -> bool:
    """Counts the commas and the opening brackets outside strings."""
    marks = _without_escapes(content).translate(None, _BEFORE_NO_VALUE)
    # A field has at most two strings.
    parts = marks.split(b'"', 4 * limit)
    return len(parts) > 4 * limit or sum(map(len, parts[::2])) > limit


def deeper_than(content: bytes, limit: int) -> bool:
    """Counts the brackets outside strings, without recursion."""
    # `replace` finds rare bytes five times as fast as `count`.
    if len(content) - len(content.replace(b"[", b"", limit + 1).replace(b"{", b"", limit + 1)) <= limit:
        return False
    marks = _without_escapes(content).translate(_STEPS, NOT_STRUCTURE)
    depth = in_string = 0
    for start in range(0, len(marks), SLICE):
        parts = marks[start : start + SLICE].split(b'"')
        steps = array("b", b"".join(parts[in_string::2]))
        if max(accumulate(steps, initial=depth)) > limit:
            return True
        depth += sum(steps)
        in_string = (in_string + len(parts) - 1) % 2
    return False
