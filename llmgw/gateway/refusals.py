"""Tells the caller's mistakes among a backend's errors, and puts them in words that clients know.

Engines give few of these a code of their own, and llama.cpp gives many the status 500, so this is the one place
where the gateway reads their sentences. Each is matched from its start, since an error may quote the prompt.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from llmgw.gateway.usage import UNREADABLE
from llmgw.relay.errors import ApiError

BACKENDS_OWN = frozenset({*range(300, 400), 401, 403, 407})
"""Statuses that tell of the backend's setup, and nothing of the client's request."""
ABOUT_THE_REQUEST = (400, 422, 500)
"""Statuses after which a request may succeed in another form. llama.cpp gives 500 when a template refuses it."""

_LONGEST = 2000
"""Of a backend's sentence, as it is read and passed on."""
_OVERFLOW = "context_length_exceeded"


def _sentences(*forms: str) -> tuple[re.Pattern[str], ...]:
    """In a form, `{name}` stands for a number."""
    numbered = (re.sub(r"\{(\w+)\}", r"(?P<\1>\\d{1,12})", form) for form in forms)
    return tuple(re.compile(form, re.DOTALL) for form in numbered)


_MAXIMUM = "This model's maximum context length is {context} tokens"
_TOO_LONG = _sentences(
    # llama.cpp
    r"request \({prompt} tokens\) exceeds the available context size \({context} tokens\)",
    r"input \({prompt} tokens\) is larger than the max context size \({context} tokens\)",
    r"input \({prompt} tokens\) is too large to process.*batch size: {context}\)",
    # vLLM. It stops counting at the limit, and then says "at least", or counts characters.
    _MAXIMUM + r"\. However, your (?:prompt contains|request has) {prompt} input tokens",
    _MAXIMUM + r"\. However, your prompt contains",
    r"The \w+ prompt \(length {prompt}\) .*longer than the maximum model length of {context}",
    r"Input length \({prompt}\) exceeds model's maximum context length \({context}\)",
    # vLLM before it lowered `max_tokens` itself.
    _MAXIMUM + r"\. However, you requested {answer} output tokens and your prompt contains {prompt} input",
    _MAXIMUM + r"\. However, you requested {answer} output tokens",
    r"'max_tokens' or .* is too large: {answer}\. " + _MAXIMUM + " and your request has {prompt} input",
    # SGLang
    r"The input \({prompt} tokens\) is longer than the model's context length \({context} tokens\)",
    r"Input length \({prompt} tokens\) exceeds the maximum allowed length \({context} tokens\)",
    r"Multimodal prompt is too long after expanding .*=> {prompt} >= {context}",
    r"Requested token count exceeds .*length of {context} tokens.*: {prompt} tokens from .* and {answer} tokens",
    # OpenAI
    _MAXIMUM + r"\. However, your messages resulted in {prompt} tokens",
    _MAXIMUM + r"[.,] [Hh]owever,? you requested {total} tokens \(.*\b{answer} (?:in|for) the completion",
    r"Input tokens exceed the configured limit of {context} tokens\. Your messages resulted in {prompt} tokens",
    r"Your input exceeds the context window",
    # Anthropic
    r"prompt is too long: {prompt} tokens > {context} maximum",
    r"input length and `max_tokens` exceed context limit: {prompt} \+ {answer} > {context}",
)
_LIMIT_OVER_CONTEXT = _sentences(
    # vLLM and SGLang, before they look at the prompt.
    r"max_\w*tokens=\d+ cannot be greater than [a-z_=]+={context}",
    r"max_completion_tokens is too large: \d+\.This model supports at most {context} completion tokens",
)
(_LIMIT_OVER_CAP,) = _sentences(
    r"max_\w*tokens is too large: \d+\. This model supports at most {cap} completion tokens, whereas"
)

_NO_TEXT = "this model does not generate text; choose one whose `task` in /v1/models is `generate`"
_NO_VECTORS = "this model does not make embeddings; choose one whose `task` in /v1/models is `embed`"
_NO_RANKS = "this model does not rank documents; choose one whose `task` in /v1/models is `rerank`"
_NO_TOOLS = "this model cannot call tools; leave `tools` out, or choose another model"
_NO_MEDIA = "this model does not take {} input; send only text, or choose another model"
_TEMPLATE = "the model's chat template refuses these messages: {}"
_NO_PARSER = "Unable to generate parser for this template"


@dataclass(frozen=True, slots=True)
class _Mistake:
    """One kind of mistake of the caller: how engines word it, and what the client is told."""

    sentence: str
    message: str
    """It has a `{}` for each group of `sentence`."""
    param: str | None = None


_MISTAKES = (
    _Mistake("the current context does not logits computation", _NO_TEXT, "model"),
    _Mistake("The model does not support (?:Chat Completions|Completions|Responses) API", _NO_TEXT, "model"),
    _Mistake("This server does not support embeddings", _NO_VECTORS, "model"),
    _Mistake("The model does not support Embeddings API", _NO_VECTORS, "model"),
    _Mistake("This model does not appear to be an embedding model", _NO_VECTORS, "model"),
    _Mistake("This server does not support reranking|The model does not support Rerank", _NO_RANKS, "model"),
    _Mistake("(?:tools|tool_choice) param requires --jinja", _NO_TOOLS, "tools"),
    _Mistake('"auto" tool choice requires --|tool_choice=.* requires --tool-call-parser', _NO_TOOLS, "tools"),
    _Mistake("(image|audio) input is not supported", _NO_MEDIA, "messages"),
    _Mistake(r"At most 0 (\w+)\(s\) may be provided", _NO_MEDIA, "messages"),
    _Mistake(
        r"\S+ is not a multimodal model|Model only supports text input|Multimodal data provided, but",
        _NO_MEDIA.format("image, audio or video"),
        "messages",
    ),
    # The rest are llama.cpp's.
    _Mistake(
        rf"(?:{_NO_PARSER}.*)?\s*-+\s*While executing .*?\nError: (?:Jinja Exception: )?(.*)", _TEMPLATE
    ),
    _Mistake(
        rf"(?:{_NO_PARSER}.*)?JSON schema conversion failed:\s*(.*)", "a JSON schema cannot be used: {}"
    ),
    _Mistake("Failed to parse messages: (.*)", "`messages` is not valid: {}", "messages"),
    _Mistake("Failed to parse tools: (.*?)(?:; tools = |$)", "`tools` is not valid: {}", "tools"),
    _Mistake(
        "Failed to parse tool call arguments as JSON: (.*)",
        "the `arguments` of a tool call in `messages` are not JSON: {}",
        "messages",
    ),
    _Mistake(
        "Failed to load image or audio file|Invalid (?:url|base64)|url must be base64 encoded",
        "an image or a sound cannot be read; send a whole file, such as a PNG or a WAV, in base64",
        "messages",
    ),
    _Mistake(
        "n_cmpl cannot be greater than the number of slots",
        "`n` is more than this model computes at once; lower it, or send several requests",
        "n",
    ),
    _Mistake(
        '"prompt" (?:must not be empty|elements must be)',
        "the prompt or input must be a string, or a list that is not empty and holds strings",
    ),
    # A field is missing, has the wrong type, or holds too large a number or half of a surrogate pair. The JSON
    # library's other errors can come from what the model wrote.
    _Mistake(
        r"\[json\.exception\.(?:type_error\.30[24-6]|out_of_range\.40[36]|(?=.*surrogate)parse_error\.101)\] (.*)",
        "a field of the request is missing or not valid: {}",
    ),
    _Mistake(
        r"((?:Cannot use both json_schema and grammar|Cannot specify grammar with tools|'\w+' is required"
        r"|Unknown reasoning format|Expected 'messages' to be an array|Invalid tool_choice).*)",
        "{}",
    ),
)
_UNSUPPORTED = ("not_supported_error", "NotImplementedError")
"""The types of llama.cpp's and vLLM's 501."""


@dataclass(frozen=True, slots=True)
class _Lengths:
    """The numbers of tokens in a backend's complaint that a request is too long. None is one that it left out."""

    context: int | None = None
    prompt: int | None = None
    answer: int = 0
    """The request's `max_tokens`, where the backend counted that too."""


class Overflow(ApiError):
    """Says that a request does not fit the context, in the words by which agents know to shorten their history."""

    def __init__(self, lengths: _Lengths, subject: str) -> None:
        if lengths.context is None:
            # LiteLLM looks for the start of the second sentence.
            message = (
                "Your input exceeds the context window of this model. "
                "This model's maximum context length is less than that."
            )
            self._for_anthropic = "prompt is too long for this model's context window"
        else:
            if lengths.prompt is None:
                tokens, qualifier = lengths.context + 1, "at least "
            else:
                tokens, qualifier = lengths.prompt + lengths.answer, ""
            message = (
                f"This model's maximum context length is {lengths.context} tokens. However, your {subject} "
                f"resulted in {qualifier}{tokens} tokens. Please reduce the length of the {subject}."
            )
            # A prompt that fills the context exactly leaves no room for an answer.
            maximum = min(lengths.context, tokens - 1)
            self._for_anthropic = f"prompt is too long: {tokens} tokens > {maximum} maximum"
        # LangChain looks for the code in the message.
        super().__init__(400, _OVERFLOW, f"{message} ({_OVERFLOW})", param=subject)

    def anthropic_body(self) -> bytes:
        return ApiError(self.status, self.code, self._for_anthropic).anthropic_body()


def fields_of(text: bytes) -> dict[str, Any]:
    """The fields of the error in a body, whether they are at its top or inside `error`."""
    try:
        body = msgspec.json.decode(text)
    except UNREADABLE:
        return {}
    if not isinstance(body, dict):
        return {}
    error = body.get("error")
    if isinstance(error, dict):
        return error
    return {**body, "message": error or body.get("message") or body.get("detail")}


def explain(error: dict[str, Any], subject: str = "messages") -> ApiError | None:
    """A 400, if the error is a mistake of the caller that is known here. `subject` is the prompt's field."""
    said = _sentence_of(error)
    if lengths := _lengths_in(said):
        return Overflow(lengths, subject)
    if error.get("code") == _OVERFLOW or error.get("type") == "exceed_context_size_error":
        return Overflow(_Lengths(), subject)
    for mistake in _MISTAKES:
        if found := re.match(mistake.sentence, said, re.DOTALL):
            message = mistake.message.format(*found.groups())
            return ApiError(400, "invalid_request", message, param=mistake.param)
    if error.get("type") in _UNSUPPORTED:
        return ApiError(400, "invalid_request", f"this model cannot answer such a request: {said}")
    return None


def lowered_limit(text: bytes, needs_limit: bool = False) -> int | None:
    """The `max_tokens` with which to ask again, if a refusal is only about that. 0 means with no limit.

    `needs_limit` is for an API on which a request cannot go without one, or would then get only 16 tokens. It gets
    the whole context in place of 0. vLLM lowers that itself, and SGLang refuses again and then tells the room.
    """
    said = _sentence_of(fields_of(text))
    if found := _LIMIT_OVER_CAP.match(said):
        return int(found["cap"])
    for sentence in _LIMIT_OVER_CONTEXT:
        if found := sentence.match(said):
            return int(found["context"]) if needs_limit else 0
    lengths = _lengths_in(said)
    if lengths is None or lengths.context is None or not lengths.answer:
        return None
    if lengths.prompt is None:
        return None if needs_limit else 0
    room = lengths.context - lengths.prompt
    return room if 0 < room < lengths.answer else None


def _sentence_of(error: dict[str, Any]) -> str:
    message = error.get("message")
    return message[:_LONGEST] if isinstance(message, str) else ""


def _lengths_in(said: str) -> _Lengths | None:
    for sentence in _TOO_LONG:
        if found := sentence.match(said):
            numbers = {name: int(digits) for name, digits in found.groupdict().items()}
            if "total" in numbers:
                numbers["prompt"] = numbers.pop("total") - numbers["answer"]
            return _Lengths(**numbers)
    return None
