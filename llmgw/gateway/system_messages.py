"""Makes a chat's instructions fit a template that knows one `system` message, at the start."""

from typing import Any

from llmgw.gateway.body import Body

_INSTRUCTS = ("system", "developer")


def with_one_opening(body: Body) -> Body:
    """Joins the instructions that open the chat, and calls later ones `system`. A template may skip `developer`."""
    messages = body.messages()
    joined = _joined(messages)
    return body if joined == messages else body.with_fields({"messages": joined})


def with_none_late(body: Body) -> Body:
    """Also hands later instructions to the user's turn where they stand, so that the cached prompt stays valid."""
    messages, fitted = body.messages(), list[dict[str, Any]]()
    is_moved = False
    for place, message in enumerate(_joined(messages)):
        is_late = place > 0 and message.get("role") == "system"
        # Some templates refuse two turns of the user's in a row.
        if (is_late or (is_moved and message.get("role") == "user")) and fitted[-1].get("role") == "user":
            fitted[-1] = _together(fitted[-1], message)
        else:
            fitted.append(message | {"role": "user"} if is_late else message)
        is_moved = is_late
    return body if fitted == messages else body.with_fields({"messages": fitted})


def _joined(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    joined: list[dict[str, Any]] = []
    for message in messages:
        if message.get("role") not in _INSTRUCTS:
            joined.append(message)
        elif len(joined) == 1 and joined[0].get("role") == "system":
            joined[0] = _together(joined[0], message)
        else:
            joined.append(message | {"role": "system"})
    return joined


def _together(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    one, other = first.get("content") or "", second.get("content") or ""
    if isinstance(one, str) and isinstance(other, str):
        return first | {"content": f"{one}\n\n{other}"}
    return first | {"content": [*_parts(one), *_parts(other)]}


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
