"""Turns a Responses request into a chat's, and into the settings that its response repeats."""

from llmgw.gateway import verbosity
from llmgw.gateway.translation.base import thinking_switches
from llmgw.gateway.translation.responses_choice import Choice
from llmgw.gateway.translation.responses_fields import (
    Format,
    Json,
    Reasoning,
    Request,
    Text,
    invalid,
    unsupported,
    without_nulls,
)
from llmgw.gateway.translation.responses_input import Conversation
from llmgw.gateway.translation.responses_tools import Tools

_SAME_IN_A_CHAT = (
    "model",
    "stream",
    "temperature",
    "top_p",
    "presence_penalty",
    "frequency_penalty",
    "prompt_cache_key",
    "user",
    "seed",
    "stop",
    "top_k",
    "min_p",
    "repetition_penalty",
    "repeat_penalty",
    "logit_bias",
    "ignore_eos",
    "cache_salt",
    "chat_template_kwargs",
)
_NO_LOGPROBS = "this model gives log probabilities only on /v1/chat/completions"
_REFUSED = {
    "previous_response_id": "the gateway stores no prompts or answers; send the whole conversation as `input`",
    "conversation": "the gateway stores no conversations; send the whole conversation as `input`",
    "prompt": "the gateway stores no prompts; send the text as `instructions`",
    "background": "the gateway stores no answers to fetch later; use `stream` for a long one",
    "context_management": "the gateway does not compact a conversation; shorten `input` in the client",
    "moderation": "the gateway moderates nothing; leave it out",
    "top_logprobs": _NO_LOGPROBS,
}
_EFFORTS_IN_THE_SCHEMA = ("none", "low", "medium", "high", "xhigh")


def refuse_unsupported(request: Request) -> None:
    for name, problem in _REFUSED.items():
        if getattr(request, name):
            raise unsupported(name, problem)
    if request.reasoning and request.reasoning.mode not in (None, "standard"):
        raise unsupported("reasoning.mode", "this model has only `standard`; use `reasoning.effort`")
    if request.prompt_cache_options and request.prompt_cache_options.prewarm:
        raise unsupported(
            "prompt_cache_options.prewarm", "send the prompt with `max_output_tokens: 1` instead"
        )
    # Its other values add to the items of hosted tools, or hide reasoning that is given openly here.
    if "message.output_text.logprobs" in (request.include or ()):
        raise unsupported("include", _NO_LOGPROBS)


def chat_request(request: Request, tools: Tools, choice: Choice) -> Json:
    text = request.text or Text()
    return without_nulls(
        **{name: getattr(request, name) for name in _SAME_IN_A_CHAT},
        messages=verbosity.with_wish(_messages(request, tools), text.verbosity),
        **_tool_fields(tools, choice),
        max_tokens=request.max_output_tokens,
        response_format=_response_format(text.format),
        reasoning_effort=(request.reasoning or Reasoning()).effort,
    )


def engine_fields(request: Request) -> Json:
    """llama.cpp ignores `reasoning_effort`, so the chat template is told itself."""
    effort = (request.reasoning or Reasoning()).effort
    if effort is None:
        return {}
    thinks = effort != "none"
    switches = thinking_switches(thinks)
    if thinks:
        switches["reasoning_effort"] = effort
    return {"chat_template_kwargs": switches | (request.chat_template_kwargs or {})}


def settings(request: Request, tools: Tools, choice: Choice) -> Json:
    """The schema wants a number for each sampling setting, so one that was not sent shows the API's default."""
    text = request.text or Text()
    effort = (request.reasoning or Reasoning()).effort
    return {
        "model": request.model,
        "instructions": request.instructions,
        "tools": tools.listed(),
        "tool_choice": choice.shown,
        "parallel_tool_calls": choice.parallel is not False,
        "text": without_nulls(format=_shown_format(text.format), verbosity=text.verbosity),
        "reasoning": {"effort": effort if effort in _EFFORTS_IN_THE_SCHEMA else None, "summary": None},
        "max_output_tokens": request.max_output_tokens,
        "max_tool_calls": request.max_tool_calls,
        "temperature": 1.0 if request.temperature is None else request.temperature,
        "top_p": 1.0 if request.top_p is None else request.top_p,
        "presence_penalty": request.presence_penalty or 0.0,
        "frequency_penalty": request.frequency_penalty or 0.0,
        "top_logprobs": 0,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "previous_response_id": None,
        "service_tier": "default",
        "metadata": request.metadata or {},
        "safety_identifier": request.safety_identifier,
        "prompt_cache_key": request.prompt_cache_key,
    }


def _messages(request: Request, tools: Tools) -> list[Json]:
    conversation = Conversation(tools)
    if request.instructions:
        conversation.add({"role": "system", "content": request.instructions}, "instructions")
    if isinstance(request.input, str):
        conversation.add({"role": "user", "content": request.input}, "input")
    else:
        for index, item in enumerate(request.input or ()):
            conversation.add(item, f"input[{index}]")
    messages = conversation.messages()
    if not messages:
        raise invalid("input", "expected a string, or at least one message")
    if request.reasoning and request.reasoning.context == "current_turn":
        conversation.forget_earlier_reasoning()
    return messages


def _tool_fields(tools: Tools, choice: Choice) -> Json:
    """Engines refuse the other two fields without a tool."""
    if not choice.offered:
        return {}
    return {
        "tools": tools.chat_tools(choice.offered),
        "tool_choice": choice.mode,
        "parallel_tool_calls": choice.parallel,
    }


def _response_format(format: Format | None) -> Json | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return {"type": "json_object"}
    if format.schema is None:
        raise invalid("text.format.schema", "a `json_schema` format needs a schema")
    schema = without_nulls(
        name=format.name or "response",
        description=format.description,
        schema=format.schema,
        strict=format.strict,
    )
    return {"type": "json_schema", "json_schema": schema}


def _shown_format(format: Format | None) -> Json:
    if format is None:
        return {"type": "text"}
    if format.type != "json_schema":
        return {"type": format.type}
    return {
        "type": "json_schema",
        "name": format.name or "response",
        "description": format.description,
        # The Open Responses schema allows nothing else here.
        "schema": None,
        "strict": bool(format.strict),
    }
