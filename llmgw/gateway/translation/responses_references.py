"""Ids that carry items, for a client that sends back only the ids of an answer. The gateway stores nothing.

Such an id is a plain one, a dot, and a JSON list of items in base64. It needs no signature, since it says nothing
that the client could not send as `input`.
"""

import base64
from collections.abc import Mapping

import msgspec

from llmgw.gateway.body import MAX_DEPTH, MAX_VALUES, deeper_than, has_more_values
from llmgw.gateway.translation.responses_fields import Json, Request, invalid
from llmgw.gateway.usage import UNREADABLE

_MARK = ".llmgw."


def will_be_sent(request: Request, headers: Mapping[bytes, bytes]) -> bool:
    """The Vercel AI SDK refers to earlier items unless it is told that the server stores none."""
    return request.store is not False and b"ai-sdk" in headers.get(b"user-agent", b"")


def needs_carrying(item: Json) -> bool:
    """The SDK sends a function's call whole."""
    return bool(item["type"] != "function_call")


def carrying(id: str, items: list[Json]) -> str:
    return id + _MARK + base64.urlsafe_b64encode(msgspec.json.encode(items)).decode()


def is_reference(item: Json) -> bool:
    if item.get("type") is None:
        return "id" in item and "role" not in item
    return bool(item["type"] == "item_reference")


def resolved(items: list[Json]) -> list[Json]:
    """With the item itself in place of each reference whose item some id carries."""
    ids = {
        index: item["id"].partition(_MARK)
        for index, item in enumerate(items)
        if is_reference(item) and isinstance(item.get("id"), str)
    }
    carried = _read([payload for _, _, payload in ids.values() if payload])
    result = list(items)
    for index, (id, _, _) in ids.items():
        # Only once, or a small request could grow without bound.
        result[index] = carried.pop(id, items[index])
    return result


def _read(payloads: list[str]) -> dict[str, Json]:
    try:
        text = b"[%b]" % b",".join(map(base64.urlsafe_b64decode, payloads))
        if has_more_values(text, MAX_VALUES) or deeper_than(text, MAX_DEPTH):
            raise invalid("input", "its references stand for too many values")
        lists = msgspec.json.decode(text, type=list[list[Json]])
        return {item["id"]: item for items in lists for item in items}
    except (ValueError, LookupError, TypeError, *UNREADABLE):
        raise invalid(
            "input", "the id of an `item_reference` is cut or changed; send it as it came"
        ) from None
