"""The parameters that an engine would ignore, though they change the answer. Each is rewritten, or refused."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from llmgw.gateway import gbnf, schemas, verbosity
from llmgw.gateway.usage import UNREADABLE
from llmgw.relay.errors import ApiError

_CHAT, _COMPLETIONS, _EMBEDDINGS = b"/chat/completions", b"/completions", b"/embeddings"
LONGEST = 2**20
"""Of a field that a rule reads. Rewriting more would stop every stream for seconds."""
_ANY_OBJECT = {"type": "object"}

Json = dict[str, Any]


class _Request:
    """Gives the rules a request's fields, and collects their changes."""

    __slots__ = ("changes", "fields", "no_seed")

    def __init__(self, fields: dict[str, msgspec.Raw], no_seed: str) -> None:
        self.fields = fields
        self.no_seed = no_seed
        self.changes: Json = {}

    def get(self, name: str, kind: Any = Any) -> Any:
        """None if it is missing or null."""
        if name not in self.fields:
            return None
        try:
            return msgspec.json.decode(self.fields[name], type=kind | None)
        except UNREADABLE as error:
            raise _invalid(name, f"is not valid: {error}") from None


_Rule = Callable[[_Request, str], None]
"""It is called with the name of a field that the request has."""


def _invalid(name: str, why: str) -> ApiError:
    return ApiError(400, "invalid_request", f"`{name}` {why}", param=name)


def _unsupported(name: str, fix: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"this model does not support `{name}`; {fix}", param=name)


def _refuse(fix: str, *idle: Any) -> _Rule:
    """`idle` are the values, beside null, that ask for nothing."""

    def rule(request: _Request, name: str) -> None:
        if request.get(name) not in (None, *idle):
            raise _unsupported(name, fix)

    return rule


def _check_type(kind: Any, request: _Request, name: str) -> None:
    request.get(name, kind)


def _best_of(request: _Request, name: str) -> None:
    if request.get(name) not in (None, 1, request.get("n")):
        raise _unsupported(name, "ask for several answers with `n`, and choose among them")


def _called(own_name: str, kind: type = float) -> _Rule:
    """For a number that the engine knows by another name."""

    def rule(request: _Request, name: str) -> None:
        if (value := request.get(name, kind)) is not None and request.get(own_name) is None:
            request.changes[own_name] = value

    return rule


def _seed(request: _Request, name: str) -> None:
    """Without sampling, a seed has nothing to do. -1 asks for a random one."""
    samples = request.get("temperature") != 0 and request.get("top_k") != 1
    if request.no_seed and samples and request.get(name) not in (None, -1):
        raise _unsupported(name, f"leave it out, or set `temperature` to 0, since {request.no_seed}")


def _verbosity(request: _Request, name: str) -> None:
    if (level := request.get(name, verbosity.Level)) is not None:
        request.changes["messages"] = verbosity.with_wish(request.get("messages", list[Json]) or [], level)


def _token_limit(request: _Request, name: str) -> None:
    if request.get(name, float) == 0:
        raise _invalid(name, "must be at least 1")


def _grammar(request: _Request, name: str) -> None:
    if grammar := request.get(name, str):
        try:
            gbnf.check(grammar)
        except gbnf.BadGrammar as error:
            raise _invalid(name, f"is not valid: {error}") from None


def _reasoning_effort(request: _Request, name: str) -> None:
    """Hands it to the chat template, as vLLM does."""
    effort = request.get(name, Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"])
    if effort is None:
        return
    variables = {"enable_thinking": False} if effort == "none" else {"enable_thinking": True, name: effort}
    request.changes["chat_template_kwargs"] = variables | (request.get("chat_template_kwargs", Json) or {})


def _enforce(schema: Any, name: str, strict: bool = True) -> None:
    try:
        schemas.make_enforceable(schema, strict)
    except schemas.Unenforceable as error:
        why = (
            f"has a schema with `{error}`, which this model cannot enforce there; set `strict` to false. It "
            f"enforces bounds on an `integer`, and either a length up to {gbnf.MOST_REPEATS} or a pattern from ^ to $ "
            "with no look-arounds or word boundaries"
        )
        raise _invalid(name, why) from None


def _json_schema(request: _Request, name: str) -> None:
    if (schema := request.get(name, Json)) is not None:
        _enforce(schema, name)
        request.changes[name] = schema or _ANY_OBJECT


class _Described(msgspec.Struct):
    """The `json_schema` of a response format."""

    schema: Json | None = None
    strict: bool | None = None


class _Format(msgspec.Struct):
    """A response format. Only llama.cpp takes a `schema` beside its type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Described | None = None
    schema: Json | None = None


def _response_format(request: _Request, name: str) -> None:
    """llama.cpp takes an empty schema, and so a plain `json_object`, for no format at all."""
    asked = request.get(name, _Format)
    if asked is None or asked.type == "text":
        return
    if _must_call(request):
        # The format is for text, and llama.cpp would put it before the call.
        request.changes[name] = {"type": "text"}
        return
    request.changes[name] = {"type": "json_schema", "json_schema": {"schema": _schema_of(asked, name)}}


def _completion_format(request: _Request, name: str) -> None:
    """llama.cpp reads a format only in a chat."""
    asked = request.get(name, _Format)
    if asked is not None and asked.type != "text":
        request.changes["json_schema"] = _schema_of(asked, name)


def _schema_of(asked: _Format, name: str) -> Json:
    if asked.type == "json_object":
        schema = asked.schema
    elif asked.json_schema is not None:
        schema = asked.json_schema.schema
    else:
        raise _invalid(name, "must have its schema in `json_schema.schema`")
    _enforce(schema, name, strict=asked.json_schema is None or asked.json_schema.strict is not False)
    return schema or _ANY_OBJECT


class _Name(msgspec.Struct):
    """Names a function."""

    name: str


class _Named(msgspec.Struct, tag="function"):
    """A choice of one function."""

    function: _Name


class _Subset(msgspec.Struct):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"]
    tools: list[_Named]


class _Allowed(msgspec.Struct, tag="allowed_tools"):
    """A choice among some of the tools."""

    allowed_tools: _Subset


def _choice(request: _Request) -> tuple[str, set[str] | None]:
    """`tool_choice` as one word, and the names of the tools to which it is limited."""
    choice = request.get("tool_choice", Literal["none", "auto", "required"] | _Named | _Allowed)
    if isinstance(choice, _Named):
        return "required", {choice.function.name}
    if isinstance(choice, _Allowed):
        return choice.allowed_tools.mode, {tool.function.name for tool in choice.allowed_tools.tools}
    return choice or "auto", None


def _must_call(request: _Request) -> bool:
    return _choice(request)[0] == "required"


def _functions(tools: list[Json]) -> list[Json]:
    functions = [tool.get("function") for tool in tools]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        raise _invalid("tools", "must hold only tools of the type `function`, each with a name")
    return [tool["function"] for tool in tools]


def _tools(request: _Request, name: str) -> None:
    if schemas.AT_RISK.search(memoryview(request.fields[name])):
        tools = request.get(name, list[Json])
        for function in _functions(tools):
            _enforce(function.get("parameters"), name, strict=function.get("strict") is True)
        request.changes[name] = tools


def _tool_choice(request: _Request, name: str) -> None:
    """llama.cpp takes every object for `auto`, so it is shown only the chosen tools."""
    word, names = _choice(request)
    if word != "required" and names is None:
        return
    tools = request.changes.get("tools") or request.get("tools", list[Json])
    if not tools:
        raise _invalid(name, "needs `tools`")
    if names is None:
        return
    offered = [function["name"] for function in _functions(tools)]
    if unknown := names.difference(offered):
        raise _invalid(name, f"names the function {min(unknown)[:100]!r}, which is not in `tools`")
    if not names:
        raise _invalid(name, "must allow at least one tool")
    request.changes[name] = word
    request.changes["tools"] = [tool for tool, called in zip(tools, offered, strict=True) if called in names]


_ONLY_TEXT = "it answers only in text"
_EVERY_CHAT = {
    "functions": _refuse("send them as `tools`", []),
    "function_call": _refuse("use `tools` and `tool_choice`", "none", "auto"),
    "modalities": _refuse(_ONLY_TEXT, ["text"], []),
    "audio": _refuse(_ONLY_TEXT),
    "web_search_options": _refuse("offer a search function in `tools`"),
    "moderation": _refuse("moderate the text with a model of your own"),
    "verbosity": _verbosity,
    "best_of": _best_of,
}
# A model may move to another engine, and a caller need not know which one has it. So each engine's own ways to
# shape an answer are refused by the others.
_FORMAT = _refuse("use `response_format`", "")
_LEAVE_OUT = _refuse("leave it out", 0, [])
_OF_OLDER_VLLM = dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _FORMAT)
_OF_VLLM = {
    "structured_outputs": _FORMAT,
    **dict.fromkeys(("bad_words", "allowed_token_ids"), _refuse("use `logit_bias`", [])),
    **dict.fromkeys(("use_beam_search", "truncate_prompt_tokens", "include_stop_str_in_output"), _LEAVE_OUT),
}
_OF_SGLANG = {"regex": _FORMAT, "ebnf": _FORMAT, "stop_regex": _refuse("use `stop`", [])}
_OF_LLAMACPP = {"grammar": _FORMAT, "repeat_penalty": _called("repetition_penalty")}
_VLLM = _OF_OLDER_VLLM | _OF_SGLANG | _OF_LLAMACPP | {"json_schema": _FORMAT}
_SGLANG = _OF_OLDER_VLLM | _OF_VLLM | _OF_LLAMACPP | {"seed": _seed}
_SUFFIX = _refuse("put the model's own fill-in-the-middle tokens in `prompt`", "")
# llama.cpp uses its default in place of a value of the wrong type.
_LLAMACPP_SAMPLING: dict[str, _Rule] = {
    **dict.fromkeys(
        ("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed"), partial(_check_type, float)
    ),
    "stop": partial(_check_type, str | list[str]),
    "logit_bias": partial(_check_type, dict[str, float | bool] | list[tuple[int | str, float | bool]]),
    "n": partial(_check_type, Annotated[int, msgspec.Meta(ge=1)]),
    "max_tokens": _token_limit,
    "max_completion_tokens": _token_limit,
    "grammar": _grammar,
    "json_schema": _json_schema,
    **_OF_OLDER_VLLM,
    **_OF_VLLM,
    **_OF_SGLANG,
    "min_tokens": _LEAVE_OUT,
    "stop_token_ids": _refuse("use `stop`", []),
    "repetition_penalty": _called("repeat_penalty"),
}
_RULES: dict[str, dict[bytes, dict[str, _Rule]]] = {
    "llamacpp": {
        _CHAT: {
            **_EVERY_CHAT,
            **_LLAMACPP_SAMPLING,
            "parallel_tool_calls": partial(_check_type, bool),
            "reasoning_effort": _reasoning_effort,
            "response_format": _response_format,
            "tools": _tools,
            "tool_choice": _tool_choice,
        },
        _COMPLETIONS: {
            **_LLAMACPP_SAMPLING,
            "best_of": _best_of,
            "echo": _refuse("put the prompt before the answer yourself", False),
            # It would give them in the shape of a chat's, in which clients find none.
            "logprobs": _refuse("ask for them in a chat completion"),
            "response_format": _completion_format,
            "suffix": _SUFFIX,
        },
        _EMBEDDINGS: {"dimensions": _refuse("leave it out, and you get the model's whole vectors")},
    },
    "vllm": {
        _CHAT: _EVERY_CHAT | _VLLM | {"thinking_budget_tokens": _called("thinking_token_budget", int)},
        _COMPLETIONS: _VLLM | {"best_of": _best_of},
    },
    "sglang": {
        _CHAT: _EVERY_CHAT | _SGLANG | {"json_schema": _FORMAT},
        _COMPLETIONS: _SGLANG | {"best_of": _best_of, "suffix": _SUFFIX},
    },
}

MARKS: dict[str, frozenset[str]] = {
    engine: frozenset(name for rules in paths.values() for name in rules) for engine, paths in _RULES.items()
}
"""By engine, the top-level fields without which `adapt` does nothing. Only llama.cpp's are in everyday requests."""


def adapt(engine: str, path: bytes, fields: dict[str, msgspec.Raw], no_seed: str = "") -> Json | None:
    """All the fields of the request that the engine obeys, or None if that is the one given. Raises `ApiError`.

    `path` is after `/v1`. `no_seed` is why the replica would ignore a seed, if it would.
    """
    request, rules = _Request(fields, no_seed), _RULES.get(engine, {}).get(path, {})
    names = [name for name in fields if name in rules]
    for name in names:
        if len(fields[name]) > LONGEST:
            raise _invalid(name, f"is larger than {LONGEST >> 20} MiB")
    if "tool_choice" in names:
        # Last, since it picks from the rewritten tools.
        names.sort(key=lambda name: name == "tool_choice")
    for name in names:
        rules[name](request, name)
    return {**fields, **request.changes} if request.changes else None
