"""The fields of a Responses request, and how a mistake in one is reported."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from llmgw.gateway.usage import UNREADABLE
from llmgw.relay.errors import ApiError

Json = dict[str, Any]
T = TypeVar("T")

_FAULT = re.compile(r"(.*?)(?: - at `\$([^`]*)`)?", re.DOTALL)
_NAMED_FIELD = re.compile(r"Object (?:missing required|contains unknown) field `(.*)`", re.DOTALL)


class Format(msgspec.Struct):
    """The form that the answer's text must have."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class Text(msgspec.Struct):
    """What is asked of the answer's text."""

    format: Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(msgspec.Struct):
    """What is asked of the model's reasoning."""

    effort: str | None = None
    mode: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    """Whose reasoning the model reads again."""


class CacheOptions(msgspec.Struct):
    """What is asked of the prompt cache."""

    prewarm: bool | None = None


class Request(msgspec.Struct, forbid_unknown_fields=True):
    """A Responses request. Items and tools are read one by one, since an item need not say its type."""

    model: str
    input: str | list[Json] | None = None
    instructions: str | None = None
    stream: bool | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, msgspec.Meta(ge=-2, le=2)] | None = None
    prompt_cache_key: str | None = None
    user: str | None = None

    # Engines' own, which clients send as `extra_body`.
    seed: int | None = None
    stop: str | list[str] | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None

    # Refused when they ask for something.
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    prompt: Json | None = None
    background: bool | None = None
    context_management: list[Json] | None = None
    moderation: Json | None = None
    prompt_cache_options: CacheOptions | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0)] | None = None

    # These cannot change an answer.
    truncation: Literal["auto", "disabled"] | None = None
    """A prompt that fits needs none, and one that does not is refused."""
    max_tool_calls: int | None = None
    """Counts only the calls of hosted tools."""
    metadata: Json | None = None
    client_metadata: Json | None = None
    store: bool | None = None
    stream_options: Json | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_retention: str | None = None
    request_country: str | None = None
    image: Json | None = None
    access_programs: Json | None = None
    background_options: Json | None = None
    storage_routing: Json | None = None


_decode = msgspec.json.Decoder(Request).decode


def invalid(param: str, problem: str, code: str = "invalid_request") -> ApiError:
    return ApiError(400, code, f"`{param}`: {problem}", param=param)


def unsupported(param: str, problem: str) -> ApiError:
    return invalid(param, problem, "unsupported_parameter")


def read_request(body: bytes) -> Request:
    try:
        return _decode(body)
    except msgspec.ValidationError as error:
        raise _mistake(error, "") from None
    except UNREADABLE:
        raise ApiError(400, "invalid_request", "the body is not valid JSON") from None


def read(value: Json, kind: type[T], path: str) -> T:
    """`path` is where the request has the value."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _mistake(error, path) from None


def type_of(value: Json, path: str, default: str | None = None) -> str:
    kind = value.get("type")
    if kind is None:
        kind = default
    if not isinstance(kind, str):
        raise invalid(f"{path}.type", "expected a string")
    return kind


def without_nulls(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _mistake(error: msgspec.ValidationError, path: str) -> ApiError:
    """msgspec gives the place of a fault only in its message."""
    problem = str(error)
    if fault := _FAULT.fullmatch(problem):
        problem, path = fault[1], path + (fault[2] or "")
    if field := _NAMED_FIELD.fullmatch(problem):
        path += f".{field[1]}"
    return invalid(path.removeprefix("."), problem[:1].lower() + problem[1:])
