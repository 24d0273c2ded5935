"""Tells an answer from what a broken backend, or a proxy in front of it, also sends with status 200."""

import json
from typing import Any

import msgspec

from llmgw.gateway.scan import NOT_STRUCTURE
from llmgw.gateway.usage import UNREADABLE, Usage

GIVEN_UP = ("abort", "error")
"""vLLM and SGLang give these as `finish_reason` when they shut down, and a client would see no fault."""


class NoAnswer(Exception):
    """A backend sent something that is no answer. The text quotes none of it, so it may be logged."""


class _Choice(msgspec.Struct, gc=False):
    """How one choice of a chat or a completion ended."""

    finish_reason: Any = None


class Answer(msgspec.Struct, gc=False):
    """The fields of a whole answer that the gateway reads."""

    usage: Usage | None = None
    error: Any = None
    object: Any = None
    choices: list[_Choice] | None = None

    @property
    def is_error(self) -> bool:
        # The Responses API gives a failed response with status 200, and its clients expect that.
        return bool(self.error) and self.object != "response"


_decode = msgspec.json.Decoder(Answer).decode


def parse_leniently(text: bytes) -> Any:
    """For what msgspec refuses and clients take, such as a log-probability of -Infinity. Raises `NoAnswer`."""
    try:
        return json.loads(text.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        check_start(text)
        raise NoAnswer("it sent JSON that is cut or malformed") from None


def check_start(text: bytes) -> None:
    first = text[:4096].removeprefix(b"\xef\xbb\xbf").lstrip()[:1]
    if first == b"<":
        raise NoAnswer("it sent a web page in place of an answer")
    if first not in (b"{", b"[") and (first or len(text) <= 4096):
        raise NoAnswer("it sent something other than JSON" if first else "it sent an empty answer")


def read_answer(whole: bytes, expected: bytes) -> Answer:
    """`expected` is the API's `answer_holds`. Raises `NoAnswer`."""
    try:
        answer = _decode(whole)
    except UNREADABLE:
        # Some servers give embeddings or a ranking as a bare list.
        found = parse_leniently(whole)
        if not found or not isinstance(found, dict | list):
            raise NoAnswer("it sent JSON that is no answer") from None
        fields = found if isinstance(found, dict) else {}
        answer = Answer(error=fields.get("error"), object=fields.get("object"))
    if answer.object == "error" and not answer.error:
        # SGLang, and older versions of vLLM, put an error's fields at the top.
        answer.error = parse_leniently(whole)
    if answer.choices == [] or (answer.usage is None and not (answer.error or expected in whole)):
        raise NoAnswer("it sent JSON that is no answer")
    for choice in answer.choices or ():
        if choice.finish_reason in GIVEN_UP:
            raise NoAnswer("its engine gave the request up")
    return answer


class Brackets:
    """Follows JSON that is too large to hold, to tell whether it ends where it should."""

    __slots__ = ("_depth", "_escape", "_in_string", "_opened")

    def __init__(self) -> None:
        self._depth = self._in_string = 0
        self._escape, self._opened = b"", False

    def feed(self, data: bytes) -> None:
        if self._escape or b"\\" in data:
            data = (self._escape + data).replace(b"\\\\", b"")
            self._escape = b"\\" if data.endswith(b"\\") else b""
            data = data.replace(b'\\"', b"")
        parts = data.translate(None, NOT_STRUCTURE).split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        if outside:
            self._opened = True
        self._depth += 2 * (outside.count(b"{") + outside.count(b"[")) - len(outside)
        self._in_string = (self._in_string + len(parts) - 1) % 2

    @property
    def closed(self) -> bool:
        return self._opened and not self._depth and not self._in_string
