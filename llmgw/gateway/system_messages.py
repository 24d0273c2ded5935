"""Makes a chat's instructions fit a template that knows one `system` message, at the start."""

import re
from itertools import takewhile
from typing import Any

from llmgw.gateway.body import Body
from llmgw.gateway.scan import find

_ABOUT_ROLES = re.compile(rb"system|developer|\brole", re.IGNORECASE)
_PAST_A_ROLE = len(b'"role": "s')


def may_have_a_late_one(content: bytes) -> bool:
    """Looks for a `system` after the first message's role, without decoding the request."""
    return find(content, b'"system"', find(content, b'"role"', 0) + _PAST_A_ROLE) >= 0


def is_about_roles(refusal: bytes) -> bool:
    return _ABOUT_ROLES.search(refusal) is not None


def with_one_opening(body: Body) -> Body:
    """Joins the instructions that open the chat, and calls later ones `system`. A template may skip `developer`."""
    messages = body.messages()
    joined = _joined(messages)
    return body if joined == messages else body.with_fields({"messages": joined})


def with_none_late(body: Body) -> Body:
    """Also hands later instructions to the user's turn where they stand, so that the cached prompt stays valid."""
    messages, turns = body.messages(), list[list[dict[str, Any]]]()
    follows_late = False
    for place, message in enumerate(_joined(messages)):
        is_late = place > 0 and message.get("role") == "system"
        # Some templates refuse two turns of the user's in a row.
        joins = is_late or (follows_late and message.get("role") == "user")
        if joins and turns[-1][0].get("role") == "user":
            turns[-1].append(message)
        else:
            turns.append([message | {"role": "user"} if is_late else message])
        follows_late = is_late
    fitted = list(map(_together, turns))
    return body if fitted == messages else body.with_fields({"messages": fitted})


def _joined(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    named = [each | {"role": "system"} if each.get("role") == "developer" else each for each in messages]
    opening = list(takewhile(lambda message: message.get("role") == "system", named))
    return [_together(opening), *named[len(opening) :]] if opening else named


def _together(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """The first, with the content of all."""
    if len(messages) == 1:
        return messages[0]
    contents = [message.get("content") or "" for message in messages]
    if all(isinstance(content, str) for content in contents):
        return messages[0] | {"content": "\n\n".join(contents)}
    return messages[0] | {"content": [part for content in contents for part in _parts(content)]}


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
