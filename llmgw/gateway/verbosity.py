"""Asks for a short or a long answer in words. No engine reads `verbosity`."""

from typing import Any, Literal

Level = Literal["low", "medium", "high"]

_WISHES = {
    "low": "Keep your answers short, and leave out what was not asked for.",
    "high": "Give thorough answers, with details and explanations.",
}


def with_wish(messages: list[dict[str, Any]], level: Level | None) -> list[dict[str, Any]]:
    """It joins the first message. One of its own would replace the template's default, or be refused."""
    if level not in _WISHES or not messages:
        return messages
    first, wish = messages[0], _WISHES[level]
    content = first.get("content") if first.get("role") in ("system", "user") else None
    if isinstance(content, list):
        return [first | {"content": [*content, {"type": "text", "text": wish}]}, *messages[1:]]
    if isinstance(content, str):
        return [first | {"content": f"{content}\n\n{wish}"}, *messages[1:]]
    return [{"role": "system", "content": wish}, *messages]
