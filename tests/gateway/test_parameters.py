"""Parameters that an engine would ignore. `test_refusals_real.py` shows that llama.cpp obeys what they become."""

import json
import re
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.engines.registry import DIALECTS, ENGINES
from llmgw.gateway import parameters
from llmgw.gateway.parameters import MARKS, adapt
from llmgw.gateway.schemas import make_enforceable
from llmgw.proto.models import ModelSpec, Profile
from llmgw.relay.errors import ApiError

CHAT, COMPLETIONS, EMBEDDINGS = b"/chat/completions", b"/completions", b"/embeddings"
GOOD_GRAMMARS = [
    'root ::= "a"',
    '# first\nroot ::=\n  "a" |\n  "b" # last\n\n',
    'root ::= ("a"\n | [b-c\\x41] .)+ my-rule?\r\nmy-rule ::= "\\"#" my-rule | ',
    'root ::= "a"{1,1999} "b"{ 2 } "c"{0,}',
    'root ::= "<" [!<]',
    'root ::= "a" "b"? root | "a"',
]
BAD_GRAMMARS = {
    "bad": "cannot be read",
    'a ::= "a"': "`root` is not defined",
    'root ::= "a" other': "`other` is not defined",
    'root ::= root "a" | "b"': "left-recursive",
    'root ::= "a"? (other "b")\nother ::= "c" | root': "left-recursive",
    'root ::= "a"{2000}': "more than 1999 times",
    'root ::= "a"\n  | "b"': "cannot be read",
    'root ::= a_b\na_b ::= "a"': "cannot be read",
    'root ::= "\\d"': "cannot be read",
    'root ::= "a': "cannot be read",
    'root ::= "a")': "cannot be read",
    'root ::= ("a"': "not closed",
    "root ::= *": "cannot be read",
}


def adapted(path=CHAT, engine="llamacpp", /, **body):
    result = adapt(engine, path, {name: msgspec.Raw(json.dumps(value)) for name, value in body.items()})
    return result and json.loads(msgspec.json.encode(result))


def refusal(path=CHAT, engine="llamacpp", /, **body):
    with pytest.raises(ApiError) as raised:
        adapted(path, engine, **body)
    error = raised.value
    assert error.status == 400 and error.param in body and f"`{error.param}`" in str(error)
    return str(error)


def tool(name, properties=None, **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(properties or ())}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def test_every_engine_has_been_gone_through():
    assert MARKS.keys() == DIALECTS.keys()


@pytest.mark.parametrize("engine", MARKS)
def test_what_asks_for_nothing_passes_unchanged(engine):
    usual = {"temperature": 0, "n": 1, "seed": 2**63, "stop": ["a"], "logit_bias": {}, "max_tokens": 9}
    chat = {"modalities": ["text"], "functions": [], "tools": [tool("a")], "tool_choice": "auto"}
    assert adapted(CHAT, engine, **usual, **chat, response_format={"type": "text"}) is None
    assert adapted(COMPLETIONS, engine, **usual, best_of=1, echo=False, suffix="") is None
    assert adapted(COMPLETIONS, engine, best_of=2, n=2) is None
    for path in (CHAT, COMPLETIONS, EMBEDDINGS):
        assert adapted(path, engine, **dict.fromkeys(MARKS[engine])) is None


@pytest.mark.parametrize("engine", MARKS)
def test_what_no_engine_does_is_refused(engine):
    assert "`tools`" in refusal(CHAT, engine, functions=[{"name": "a"}])
    assert "`tool_choice`" in refusal(CHAT, engine, function_call={"name": "a"})
    assert "only in text" in refusal(CHAT, engine, modalities=["text", "audio"])
    assert "only in text" in refusal(CHAT, engine, audio={"voice": "a"})
    assert "search function" in refusal(CHAT, engine, web_search_options={})
    assert "`n`" in refusal(COMPLETIONS, engine, best_of=3)


def test_what_an_engine_obeys_or_refuses_itself_is_left_to_it():
    assert adapted(EMBEDDINGS, "vllm", dimensions=8) is None
    assert adapted(COMPLETIONS, "vllm", suffix="a", echo=True, logprobs=1) is None
    assert adapted(CHAT, "sglang", tools=[tool("a")], tool_choice=named("a"), reasoning_effort="low") is None
    assert adapted(CHAT, "", functions=[{"name": "a"}]) is None
    assert "fill-in-the-middle" in refusal(COMPLETIONS, "sglang", suffix="a")


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (EMBEDDINGS, "dimensions", 8),
        (COMPLETIONS, "echo", True),
        (COMPLETIONS, "suffix", "a"),
        (COMPLETIONS, "logprobs", 0),
        (COMPLETIONS, "max_tokens", 0),
        (CHAT, "max_tokens", "3"),
        (CHAT, "temperature", "hot"),
        (CHAT, "stop", 5),
        (CHAT, "n", 0),
        (CHAT, "logit_bias", {"5": "-100"}),
        (CHAT, "reasoning_effort", "some"),
        (CHAT, "response_format", "json"),
        (CHAT, "response_format", {"type": "json_schema", "schema": {}}),
        (CHAT, "response_format", format_of(5)),
        (CHAT, "tool_choice", "required"),
        (CHAT, "tool_choice", {"type": "custom", "custom": {"name": "a"}}),
    ],
)
def test_what_llamacpp_would_ignore_is_refused(path, name, value):
    assert name in refusal(path, **{name: value})


@pytest.mark.parametrize(
    ("name", "value", "readers"),
    [
        ("guided_json", {}, []),
        ("structured_outputs", {"choice": ["a"]}, ["vllm"]),
        ("bad_words", ["a"], ["vllm"]),
        ("use_beam_search", True, ["vllm"]),
        ("regex", "a+", ["sglang"]),
        ("grammar", 'root ::= "a"', ["llamacpp"]),
        ("min_tokens", 5, ["vllm", "sglang"]),
        ("stop_token_ids", [5], ["vllm", "sglang"]),
    ],
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_one_engines_parameter_is_refused_by_the_others(path, name, value, readers):
    for engine in MARKS:
        if engine in readers:
            assert adapted(path, engine, **{name: value}) is None
        else:
            assert "does not support" in refusal(path, engine, **{name: value})


@pytest.mark.parametrize("engine", MARKS)
def test_the_penalty_for_repeats_has_both_its_names(engine):
    other, own = "repeat_penalty", "repetition_penalty"
    if engine == "llamacpp":
        other, own = own, other
    assert adapted(CHAT, engine, **{other: 1.2})[own] == 1.2
    assert adapted(CHAT, engine, **{other: 1.2, own: 1.1}) is None


@pytest.mark.parametrize("engine", MARKS)
def test_verbosity_is_asked_for_in_the_first_message(engine):
    def first(content, level, role="user"):
        return adapted(CHAT, engine, messages=[{"role": role, "content": content}], verbosity=level)[
            "messages"
        ][0]

    assert first("Hi", "medium")["content"] == "Hi"
    assert first("Hi", "low")["content"].startswith("Hi\n\nKeep your answers short")
    assert first([{"type": "text", "text": "Hi"}], "high")["content"][1]["text"].startswith("Give thorough")
    assert first("Hi", "low", "assistant")["role"] == "system"
    assert "not valid" in refusal(CHAT, engine, verbosity="loud")


def test_only_sglang_needs_a_flag_to_read_a_seed():
    def reason(engine, *args):
        spec = ModelSpec(name="m", source="hf:any/name", engine=engine, args=list(args))
        return ENGINES[engine].no_seed(spec, Profile(engine=engine))

    assert "--enable-deterministic-inference" in reason("sglang")
    assert reason("sglang", "--enable-deterministic-inference") == reason("vllm") == reason("llamacpp") == ""


def test_llamacpp_is_shown_only_the_chosen_tools():
    a, b, c = tools = [tool(name) for name in "abc"]
    result = adapted(model="m", tools=tools, tool_choice=named("b"))
    assert result == {"model": "m", "tools": [b], "tool_choice": "required"}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("c"), named("a")]}}
    assert adapted(tools=tools, tool_choice=allowed) == {"tools": [a, c], "tool_choice": "auto"}
    assert "'d', which is not in `tools`" in refusal(tools=tools, tool_choice=named("d"))


def test_a_call_that_is_required_comes_before_a_format():
    result = adapted(tools=[tool("a")], tool_choice="required", response_format={"type": "json_object"})
    assert result["response_format"] == {"type": "text"}


@pytest.mark.parametrize("asked", [{"type": "json_object"}, format_of({}), format_of(None)])
def test_a_format_without_a_schema_is_any_object(asked):
    assert adapted(response_format=asked)["response_format"] == format_of({"type": "object"})


def test_the_effort_reaches_the_template_unless_the_caller_set_its_variables():
    assert adapted(reasoning_effort="none")["chat_template_kwargs"] == {"enable_thinking": False}
    result = adapted(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
    assert result["chat_template_kwargs"] == {"enable_thinking": False, "reasoning_effort": "low"}


@given(st.text("a1_ -./d]\\", max_size=3))
def test_a_rewritten_pattern_means_the_same(text):
    for pattern in (r"^\d+\w?$", r"^[\d\-a]+$", r"^[^\s\]]*$", r"^a\.\-?\/?$", r"^\\d$"):
        plain = adapted(json_schema={"pattern": pattern})["json_schema"]["pattern"]
        assert bool(re.match(plain, text)) == bool(re.match(pattern, text))


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("pattern", r"^\ba$"),
        ("pattern", "^(?!a)b$"),
        ("pattern", "a"),
        ("pattern", "^a{1,2000}$"),
        ("maxLength", 2000),
    ],
)
def test_what_cannot_be_enforced_is_refused_or_in_a_loose_tool_described(keyword, value):
    properties = {"pattern": {"anyOf": [{"type": "string", keyword: value}]}}
    assert f"{keyword} {value}" in refusal(response_format=format_of({"$defs": properties}))
    assert f"{keyword} {value}" in refusal(tools=[tool("a", properties, strict=True)])
    described = {"pattern": {"anyOf": [{"type": "string", "description": f"({keyword} {value})"}]}}
    assert adapted(tools=[tool("a", properties)]) == {"tools": [tool("a", described)]}


def test_a_grammar_is_checked():
    for grammar in GOOD_GRAMMARS:
        assert adapted(grammar=grammar) is None
    for grammar, why in BAD_GRAMMARS.items():
        assert why in refusal(grammar=grammar)


def test_a_grammar_that_could_crash_llamacpp_is_refused():
    for grammar in ('root ::= "a" !<[6]>', "root ::= <think>"):
        assert "angle brackets" in refusal(grammar=grammar)


_WORDS = st.sampled_from(
    ["type", "function", "name", "parameters", "pattern", "schema", "json_object", "required"]
)
_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | _WORDS
    | st.text('^$\\[](){}|*"a\n:=', max_size=9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
)


@given(st.sampled_from([CHAT, COMPLETIONS]), st.sampled_from(sorted(MARKS["llamacpp"])), _VALUES)
def test_no_value_gives_anything_but_a_request_or_a_400(path, name, value):
    with suppress(ApiError):
        result = adapted(path, **{name: value})
        assert result is None or name in result


@pytest.mark.parametrize("pattern", [r"^[\w-.]+$", r"^[\w\s-.]+$", r"^[.-\d]+$", r"^[a-c\d]+$"])
def test_a_hyphen_beside_a_class_makes_no_range(pattern):
    schema = {"pattern": pattern}
    make_enforceable(schema, strict=True)
    meant = pattern.replace("-.", r"\-.").replace(".-", r".\-")
    for character in "ab-._ 5!#,/":
        assert bool(re.fullmatch(schema["pattern"], character)) == bool(re.fullmatch(meant, character)), (
            character
        )


def test_a_grammar_or_a_schema_that_would_take_seconds_to_read_is_refused():
    deep = {"grammar": "root ::= " + '("a"|' * 101 + '"b"' + ")" * 101}
    for fields, words in (
        (deep, "nested"),
        ({"json_schema": {"pattern": "^" + "[]" * 2**19 + "$"}}, "1 MiB"),
    ):
        raw = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in fields.items()}
        with pytest.raises(ApiError, match=words):
            parameters.adapt("llamacpp", b"/chat/completions", raw)


@pytest.mark.parametrize("kind", ["x" * 10_000, ["null"] * 1000])
def test_a_type_does_not_multiply_by_its_choices(kind):
    schema = {"type": kind, "anyOf": [{}] * 1000}
    assert len(json.dumps(adapted(response_format=format_of(schema)))) < 30_000


def test_a_format_that_is_not_strict_takes_what_cannot_be_enforced():
    asked = format_of({"type": "number", "maximum": 1})
    assert "set `strict` to false" in refusal(response_format=asked)
    asked["json_schema"]["strict"] = False
    assert adapted(response_format=asked)["response_format"]["json_schema"]["schema"]["type"] == "number"


def test_a_listed_value_that_breaks_a_bound_is_refused():
    assert "maximum 10" in refusal(response_format=format_of({"enum": [1, 5, 50], "maximum": 10}))
    assert adapted(response_format=format_of({"enum": [1, "a"], "maximum": 10, "minLength": 1}))
