"""Finds a prompt's links to images and other media, for an engine that would fetch them from any host."""

import json
import re
from collections.abc import Iterator

from llmgw.gateway.body import Body
from llmgw.gateway.scan import contains
from llmgw.relay.errors import ApiError

_MEDIA = ("image_url", "audio_url", "video_url", "input_audio", "input_video", "source")
_QUOTED = tuple(json.dumps(key).encode() for key in _MEDIA)
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
"""JSON can spell `h` as an escape too. Only a body that could hold a link is worth parsing."""


def refusal(body: Body) -> ApiError | None:
    if body.has_no_links:
        return None
    error = _search(body.content)
    body.has_no_links = error is None
    return error


def holds_any(chat: Body) -> bool:
    return any(key in part for part in _parts(chat.messages()) for key in _MEDIA)


def _search(content: bytes) -> ApiError | None:
    may_have_one = contains(content, b"http") and any(contains(content, key) for key in _QUOTED)
    if not may_have_one and not (contains(content, b"\\u00") and _ESCAPED_LETTER.search(content)):
        return None
    try:
        fields = json.loads(content)
        parts = [*_parts(fields.get("messages")), *_parts(fields.get("input")), *_parts(fields.get("system"))]
    except (ValueError, RecursionError):
        return ApiError(400, "invalid_request", "the body is not valid JSON")
    if any(_is_link(part.get(key)) for part in parts for key in _MEDIA):
        message = "this model fetches no URLs; send the image or sound itself, as a data: URL or in base64"
        return ApiError(400, "invalid_request", message)
    return None


def _parts(items: object) -> Iterator[dict[str, object]]:
    """Messages and the parts of their content, also inside a tool's result."""
    for item in items if isinstance(items, list) else []:
        if isinstance(item, dict):
            yield item
            yield from _parts(item.get("content"))
            yield from _parts(item.get("output"))


def _is_link(media: object) -> bool:
    values = media.values() if isinstance(media, dict) else [media]
    return any(isinstance(value, str) and value.startswith("http") for value in values)
