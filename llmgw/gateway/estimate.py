"""Estimates a request's tokens, for the time before an engine has counted them, or in case it never does."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from llmgw.gateway.body import Body
from llmgw.gateway.scan import contains, weigh
from llmgw.gateway.usage import UNREADABLE

MEDIA_TOKENS = 1024
"""About what an image costs, whatever its size."""
MEDIA_BYTES_A_TOKEN = 256
"""Sound, video and files cost more the longer they are."""
USUAL_ANSWER, LONGEST_ANSWER = 64, 1024
"""Held for an answer without a stated maximum, and with one. Coding agents state 32,000 and use few."""
OPEN_ANSWER, LONGEST_OPEN_ANSWER = 4096, 32_768
"""The same two for a budget. They are larger, since a budget that is overspent does not mend within a minute."""
MOST_VALUES = 100_000
"""A body with more is not decoded, since every open stream waits meanwhile. All of it counts as text."""

_IMAGES = ("image_url", "input_image", "image")
_MEDIA = (*_IMAGES, "input_audio", "audio_url", "video_url", "input_video", "file", "input_file", "document")
_RESULTS = {"tool_result": "content", "function_call_output": "output"}
_TOKEN_IDS = re.compile(rb"[\[\s]+[0-9]")
_WHOLE_NUMBER = re.compile(rb'"?([0-9]{1,9})')


def _quarters(byte: int) -> int:
    character = bytes([byte])
    if character.isupper() or byte >= 0x80:
        return 2
    return 1 if character == b" " or (character.islower() and character not in b"jkqvz") else 4


_QUARTERS = bytes(map(_quarters, range(256)))
_SPACES_AND_WHOLES = bytes(byte == ord(" ") or _QUARTERS[byte] == 4 for byte in range(256))


def text_tokens(text: bytes) -> int:
    """No tokenizer makes more than one token of a byte, and no byte counts for less than a quarter.

    Only common letters count that little. Capitals and the bytes of other scripts count a half, and digits, signs
    and rare letters a whole token. Each word counts at least one.
    """
    by_bytes, by_words = weigh(text, _QUARTERS) // 4, weigh(text, _SPACES_AND_WHOLES)
    return by_bytes if by_bytes > by_words else by_words


def held_tokens(body: Body) -> tuple[int, int]:
    """What a request holds of its key's limit while it is open, for its prompt and for its answers."""
    if body.estimate is None:
        body.estimate = _estimate(body)
    return body.estimate


def most_tokens(body: Body, generates: bool, to_spare: float = 0) -> int:
    """What a request holds of its key's budgets while it is open. Within `to_spare`, a rough bound will do."""
    asked, roughly = body.asked, len(body.content) + LONGEST_OPEN_ANSWER
    if roughly < to_spare and asked.messages and not (asked.n or asked.n_cmpl or asked.best_of):
        return roughly
    prompt, short_answers = held_tokens(body)
    if not generates:
        return prompt
    most = _largest(asked.max_tokens, asked.max_completion_tokens, asked.max_output_tokens)
    answers = short_answers // (min(most, LONGEST_ANSWER) or USUAL_ANSWER) or 1
    return prompt + min(answers, MOST_VALUES) * (min(most, LONGEST_OPEN_ANSWER) or OPEN_ANSWER)


def _estimate(body: Body) -> tuple[int, int]:
    asked, content = body.asked, body.content
    given = bytes(asked.prompt or asked.input) if asked.prompt or asked.input else b""
    prompts = 1
    if given and _TOKEN_IDS.match(given) and b'"' not in given:
        prompt = given.count(b",") + 1 + text_tokens(content.replace(given, b"", 1))
        prompts = max(given.count(b"[") - 1, 1)
    else:
        # Decoding also turns each \uXXXX into the one character that it is.
        if (contains(content, b"\\u") or _may_hold_media(content)) and (fields := _decoded(content)):
            prompt = sum(tokens for _, tokens in _take_media(fields))
            prompt += text_tokens(msgspec.json.encode(fields))
        else:
            prompt = text_tokens(content)
        if asked.prompt:
            prompts = _length(given)
    if asked.query:
        # A reranker reads the query again with each document.
        prompt += text_tokens(bytes(asked.query)) * (_length(bytes(asked.documents)) - 1)
    answer = USUAL_ANSWER if asked.messages or asked.prompt else 0
    if asked.max_tokens or asked.max_completion_tokens or asked.max_output_tokens:
        most = _largest(asked.max_tokens, asked.max_completion_tokens, asked.max_output_tokens)
        answer = min(most, LONGEST_ANSWER) or answer
    if asked.n or asked.n_cmpl or asked.best_of:
        answer *= _largest(asked.n, asked.n_cmpl, asked.best_of) or 1
    return prompt, prompts * answer


def estimated_prompt(body: Body) -> int:
    """For the usage, where a backend never said: four bytes a token, and nothing for media."""
    size = sum(map(len, body.prompt_parts))
    if _may_hold_media(body.content) and (fields := _decoded(body.content)):
        size -= sum(length for length, _ in _take_media(fields))
    return max(size, 0) // 4 + 1


def _may_hold_media(content: bytes) -> bool:
    return contains(content, b"base64") or contains(content, b'_url"') or contains(content, b"input_audio")


def _decoded(content: bytes) -> Any:
    if content.count(b",") <= MOST_VALUES:
        with suppress(*UNREADABLE):
            return msgspec.json.decode(content)
    return None


def _take_media(fields: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Removes media from the places where an engine reads it as such, and gives each one's bytes and tokens."""
    for message in (*_objects(fields.get("messages")), *_objects(fields.get("input"))):
        for part in _parts(message, _RESULTS.get(str(message.get("type")), "content")):
            if (kind := part.get("type")) in _MEDIA and (size := _take_data(part)):
                longer = 0 if kind in _IMAGES else size // MEDIA_BYTES_A_TOKEN
                yield size, max(MEDIA_TOKENS, longer)


def _objects(items: object) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _parts(holder: dict[str, Any], field: str) -> Iterator[dict[str, Any]]:
    for part in _objects(holder.get(field)):
        yield part
        if inner := _RESULTS.get(str(part.get("type"))):
            yield from _parts(part, inner)


def _take_data(part: dict[str, Any]) -> int:
    holder = part.get(part["type"]) or part.get("source")
    if not isinstance(holder, dict):
        holder = part
    elif holder.get("type") in ("text", "content"):
        return 0  # A document of plain text.
    for name in ("url", "data", "file_data", "image_url"):
        if isinstance(holder.get(name), str):
            return len(holder.pop(name))
    return 0


def _length(value: bytes) -> int:
    """Of a list, at least 1. One that is too long to decode has at most an item for each comma."""
    if not value.startswith(b"["):
        return 1
    return max(len(items), 1) if (items := _decoded(value)) is not None else value.count(b",") + 1


def _largest(*values: msgspec.Raw) -> int:
    """Engines also take 8.0 and "8" for 8."""
    largest = 0
    for value in values:
        if value and (found := _WHOLE_NUMBER.match(value)):
            largest = max(largest, int(found[1]))
    return largest
