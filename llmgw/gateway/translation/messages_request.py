"""Turns a request to the Messages API into a chat's request."""

from typing import Any

from llmgw.gateway.translation import messages_schema as schema
from llmgw.gateway.translation.base import thinking_switches
from llmgw.gateway.translation.messages_edits import apply_edits
from llmgw.gateway.translation.messages_history import ChatMessage, chat_messages
from llmgw.gateway.translation.messages_schema import invalid
from llmgw.gateway.translation.messages_tools import tool_fields

_SAME_IN_A_CHAT = (
    *("stream", "temperature", "top_p", "top_k", "seed", "min_p", "prompt_cache_key", "cache_salt"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "chat_template_kwargs"),
)
_EFFORTS = {"xhigh": "high", "max": "high"}
"""Not every engine takes the levels above `high`."""


def to_chat(request: schema.Request) -> dict[str, Any]:
    # Before the edits, which may clear the result that loaded a tool.
    tools = tool_fields(request)
    apply_edits(request)
    chat = {"model": request.model, "messages": _conversation(request), **tools, **_output_fields(request)}
    for name in _SAME_IN_A_CHAT:
        if (value := getattr(request, name)) is not None:
            chat[name] = value
    schema.check_depth(request.chat_template_kwargs or {}, "chat_template_kwargs")
    if request.max_tokens is not None:
        # 0 asks only to warm the cache, and engines refuse it or take it for no limit.
        chat["max_tokens"] = max(request.max_tokens, 1)
    if request.stop_sequences:
        chat["stop"] = request.stop_sequences
    # Anthropic's 0 leaves one token to choose from. vLLM and SGLang refuse it.
    if request.top_p == 0:
        chat["top_p"] = 1e-6
    if request.top_k == 0:
        del chat["top_k"]
    if is_prefilled(chat) and request.max_tokens is not None:
        _check_prefill(request, chat)
    return chat


def is_prefilled(chat: dict[str, Any]) -> bool:
    return bool(chat["messages"][-1]["role"] == "assistant")


def wants_thinking(request: schema.Request) -> bool:
    if request.thinking:
        return request.thinking.type != "disabled"
    return (request.chat_template_kwargs or {}).get("enable_thinking") is True


def thinking_fields(request: schema.Request, *, prefilled: bool) -> dict[str, Any]:
    """Unasked, a model keeps its default. If one that always reasons is told not to, that ends up in its text."""
    if request.thinking is None and not prefilled:
        return {}
    thinks = wants_thinking(request) and not prefilled
    switches = thinking_switches(thinks) | (request.chat_template_kwargs or {})
    fields: dict[str, Any] = {"chat_template_kwargs": switches}
    if thinks and request.thinking and request.thinking.budget_tokens:
        fields["thinking_budget_tokens"] = request.thinking.budget_tokens
    return fields


def _conversation(request: schema.Request) -> list[ChatMessage]:
    messages = chat_messages(request)
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and not last["content"] and "tool_calls" not in last:
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        raise invalid("messages", "at least one message of the user's is required")
    return messages


def _check_prefill(request: schema.Request, chat: dict[str, Any]) -> None:
    if "tool_calls" in chat["messages"][-1]:
        raise invalid(
            "messages", "the last message has a `tool_use`; add a user message with its `tool_result`"
        )
    # An engine's grammar would begin anew, in the middle of the answer.
    conflicts = {
        "output_config.format": "response_format" in chat,
        "tool_choice": chat.get("tool_choice") == "required",
        "thinking": request.thinking is not None and request.thinking.type == "enabled",
    }
    for field, conflicting in conflicts.items():
        if conflicting:
            raise invalid(field, "it cannot be used with a last message of the assistant's; leave one out")


def _output_fields(request: schema.Request) -> dict[str, Any]:
    config = request.output_config or schema.OutputConfig()
    if config.task_budget:
        raise invalid("output_config.task_budget", "this model cannot keep to one; use `max_tokens`")
    if config.format and request.output_format:
        raise invalid("output_format", "`output_config.format` replaces it; give only that")
    fields: dict[str, Any] = {}
    if format := config.format or request.output_format:
        schema.check_depth(format.schema, "output_config.format.schema")
        described = {"name": "output", "schema": format.schema, "strict": True}
        fields["response_format"] = {"type": "json_schema", "json_schema": described}
    effort = config.effort
    for message in request.messages:
        if isinstance(message, schema.System) and message.output_config:
            effort = message.output_config.effort or effort
    if effort:
        fields["reasoning_effort"] = _EFFORTS.get(effort, effort)
    return fields
