"""The shape of a request to the Messages API, without the fields that cannot change its answer."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llmgw.gateway.usage import UNREADABLE
from llmgw.relay.errors import ApiError

Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Name = Annotated[str, Meta(min_length=1)]
Effort = Literal["low", "medium", "high", "xhigh", "max"]


class Tagged(Struct, tag_field="type"):
    """An object whose `type` says which fields it has."""


class Text(Tagged, tag="text"):
    """A block of text."""

    text: str


class Base64Source(Tagged, tag="base64"):
    """The bytes of an image or a document."""

    media_type: Annotated[str, Meta(pattern=r"\A[\w.+-]+/[\w.+-]+\Z")]
    data: Name


class UrlSource(Tagged, tag="url"):
    """A link to an image or a document."""

    url: Annotated[str, Meta(pattern=r"\A(https?://|data:)")]


class FileSource(Tagged, tag="file"):
    """A file that is stored with Anthropic."""


class TextSource(Tagged, tag="text"):
    """A document of plain text."""

    data: str


class Image(Tagged, tag="image"):
    """A block with an image."""

    source: Base64Source | UrlSource | FileSource


class BlocksSource(Tagged, tag="content"):
    """A document that is made of blocks."""

    content: str | list[Text | Image]


class Citations(Struct):
    """Whether the answer must cite a document."""

    enabled: bool = False


class Document(Tagged, tag="document"):
    """A block with a document."""

    source: TextSource | BlocksSource | Base64Source | UrlSource | FileSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResult(Tagged, tag="search_result"):
    """A block with a passage that the application has found."""

    source: str
    title: str
    content: list[Text]
    citations: Citations | None = None


class ToolReference(Tagged, tag="tool_reference"):
    """A tool that the client's own search has found."""

    tool_name: str


class ToolUse(Tagged, tag="tool_use"):
    """A call that the model made earlier."""

    id: Name
    name: Name
    input: dict[str, Any]


class ToolResult(Tagged, tag="tool_result"):
    """What a call returned."""

    tool_use_id: str
    content: str | list[Text | Image | Document | SearchResult | ToolReference] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class Thinking(Tagged, tag="thinking"):
    """The reasoning of an earlier answer."""

    thinking: str = ""
    signature: str | None = None


class RedactedThinking(Tagged, tag="redacted_thinking"):
    """Reasoning that only Anthropic can read."""


class Tool(Struct):
    """A tool of the client's, or with a `type`, one that Anthropic defines."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class NamedTool(Tagged, tag="tool_reference"):
    """Names a tool that the request has defined."""

    name: str


class InlineTool(Tagged, tag="tool_definition"):
    """Defines a tool in mid-conversation."""

    definition: Tool


class ToolAddition(Tagged, tag="tool_addition"):
    """Offers a tool from here on."""

    tool: NamedTool | InlineTool


class ToolRemoval(Tagged, tag="tool_removal"):
    """Withdraws a tool from here on."""

    tool: NamedTool


class Format(Struct):
    """The schema that the answer's text must follow."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    """What the answer must look like, and how hard the model should work for it."""

    effort: Effort | None = None
    format: Format | None = None
    task_budget: dict[str, Any] | None = None


class User(Struct, tag_field="role", tag="user"):
    """A message of the user's."""

    content: str | list[Text | Image | Document | SearchResult | ToolResult]


class Assistant(Struct, tag_field="role", tag="assistant"):
    """An earlier answer, or the start of this one."""

    content: str | list[Text | Thinking | RedactedThinking | ToolUse]


class System(Struct, tag_field="role", tag="system"):
    """Instructions in mid-conversation."""

    content: str | list[Text | ToolAddition | ToolRemoval] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class ToolChoice(Struct):
    """Whether the model may or must call tools."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    """Whether the model reasons, and whether the client sees that."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class Amount(Struct):
    """A threshold of an edit."""

    type: Literal["input_tokens", "tool_uses", "thinking_turns", "all"]
    value: Count = 0


class ClearThinking(Tagged, tag="clear_thinking_20251015"):
    """Asks to leave the reasoning of older turns out of the prompt."""

    keep: Amount | Literal["all"] | None = None


class ClearToolUses(Tagged, tag="clear_tool_uses_20250919"):
    """Asks to leave older results of tools out of a long prompt."""

    trigger: Amount | None = None
    keep: Amount | None = None
    clear_at_least: Amount | None = None
    clear_tool_inputs: bool | list[str] | None = None
    exclude_tools: list[str] | None = None


class ContextManagement(Struct):
    """Edits of the conversation, made before the model sees it."""

    edits: list[ClearThinking | ClearToolUses] | None = None


class Request(Struct):
    """The fields of a request that bear on its answer."""

    model: str
    messages: Annotated[list[User | Assistant | System], Meta(min_length=1)]
    max_tokens: Count | None = None
    """A request to count tokens has none."""
    stream: bool | None = None
    system: str | list[Text] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None
    context_management: ContextManagement | None = None
    stop_sequences: list[Name] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Count | None = None
    # These are the engines' own, which a client can send as `extra_body`.
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None


_WITHOUT_EFFECT = (
    *("metadata", "cache_control", "diagnostics", "user_profile_id", "workspace_id"),
    *("anthropic_beta", "anthropic_version", "betas"),
    *("service_tier", "speed", "inference_geo", "billing_policy", "server_timeout_minutes"),
    *("fallbacks", "fallback_credit_token"),
)
_KNOWN = frozenset((*Request.__struct_fields__, *_WITHOUT_EFFECT))
_EMPTY = (b"null", b"[]", b"{}")
_MOST_LEVELS = 100
_MISSING = re.compile(r"Object missing required field `(\w+)`")

_decode = msgspec.json.Decoder(Request).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def invalid(field: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{field}: {problem}", param=field)


def decode(body: bytes) -> Request:
    try:
        request, fields = _decode(body), _decode_fields(body)
    except msgspec.ValidationError as error:
        raise _explain(str(error)) from None
    except UNREADABLE:
        raise ApiError(
            400, "invalid_request", "the body is not valid JSON, or is nested too deeply"
        ) from None
    for name, value in fields.items():
        if name not in _KNOWN and bytes(value) not in _EMPTY:
            raise invalid(name[:100], "this model does not support the parameter; leave it out")
    return request


def _explain(error: str) -> ApiError:
    problem, found, path = error.rpartition(" - at `$")
    if not found:
        problem, path = error, ""
    field = path.rstrip("`")
    if missing := _MISSING.fullmatch(problem):
        field, problem = f"{field}.{missing[1]}", "the field is required"
    elif problem.startswith("Invalid"):
        problem = f"{problem[:200]}, which this model does not support here; change it or leave it out"
    return invalid(field.lstrip(".") or "body", problem[0].lower() + problem[1:])


def check_depth(value: dict[str, Any], field: str) -> None:
    """Free-form JSON goes into the chat as it is, where it must not overflow an encoder's stack."""
    level: list[Any] = [value]
    for _ in range(_MOST_LEVELS):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, (dict, list))
        ]
        if not level:
            return
    raise invalid(field, f"it is nested more than {_MOST_LEVELS} levels deep")
