"""Makes the edits that a Messages request asks for in `context_management`."""

from typing import Any

import msgspec

from llmgw.gateway.estimate import MEDIA_TOKENS, text_tokens
from llmgw.gateway.translation import messages_schema as schema

CLEARED = "[This result was cleared to save space.]"
_TRIGGER = schema.Amount("input_tokens", 100_000)
_KEPT_USES = 3


def apply_edits(request: schema.Request) -> None:
    edits = request.context_management.edits if request.context_management else None
    # Each kind once, since each reads the whole conversation.
    if edits and len({type(edit) for edit in edits}) < len(edits):
        raise schema.invalid("context_management.edits", "give each type of edit once")
    for edit in edits or ():
        if isinstance(edit, schema.ClearThinking):
            _clear_thinking(request, edit)
        else:
            _clear_tool_uses(request, edit)


def _clear_thinking(request: schema.Request, edit: schema.ClearThinking) -> None:
    keep = edit.keep or schema.Amount("thinking_turns", 1)
    if isinstance(keep, str) or keep.type == "all":
        return
    # A turn lasts through the model's calls, until the user speaks again.
    turns, counted = 0, False
    for message in reversed(request.messages):
        if isinstance(message, schema.User):
            if not any(isinstance(block, schema.ToolResult) for block in _blocks(message.content)):
                counted = False
        elif isinstance(message, schema.Assistant) and isinstance(message.content, list):
            rest = [block for block in message.content if not isinstance(block, schema.Thinking)]
            if len(rest) < len(message.content) and not counted:
                turns, counted = turns + 1, True
            if turns > keep.value:
                message.content = list(rest)


def _clear_tool_uses(request: schema.Request, edit: schema.ClearToolUses) -> None:
    blocks = [block for message in request.messages for block in _blocks(message.content)]
    uses = [block for block in blocks if isinstance(block, schema.ToolUse)]
    trigger = edit.trigger or _TRIGGER
    size = len(uses) if trigger.type == "tool_uses" else _prompt_tokens(request)
    if size <= trigger.value:
        return
    excluded = set(edit.exclude_tools or ())
    uses = [use for use in uses if use.name not in excluded]
    keep = edit.keep.value if edit.keep else _KEPT_USES
    old = {use.id: use for use in uses[: max(len(uses) - keep, 0)]}
    results = [block for block in blocks if isinstance(block, schema.ToolResult) and block.tool_use_id in old]
    if edit.clear_at_least and _tokens(results) < edit.clear_at_least.value:
        return
    for result in results:
        result.content = CLEARED
    named = set(edit.clear_tool_inputs) if isinstance(edit.clear_tool_inputs, list) else set()
    for use in old.values():
        if edit.clear_tool_inputs is True or use.name in named:
            use.input = {}


def _blocks(content: str | list[Any]) -> list[Any]:
    return [] if isinstance(content, str) else content


def _prompt_tokens(request: schema.Request) -> int:
    contents = [message.content for message in request.messages]
    return _tokens([request.system, request.tools, *contents])


def _tokens(value: object) -> int:
    """An estimate, since no engine has seen the prompt yet."""
    if isinstance(value, list):
        return sum(map(_tokens, value))
    if isinstance(value, schema.ToolResult):
        return _tokens(value.content)
    if isinstance(value, schema.Image):
        return MEDIA_TOKENS
    try:
        return text_tokens(msgspec.json.encode(value))
    except RecursionError:
        raise schema.invalid("body", "it is nested too deeply") from None
