"""What the real llama.cpp says to a caller's mistakes, and that it obeys the requests that are rewritten for it."""

import json
import re

import httpx
import pytest

from llmgw.gateway.failures import Cause
from tests.artifacts.serving import llama_server
from tests.gateway.test_parameters import BAD_GRAMMARS, GOOD_GRAMMARS, adapted, format_of, named, tool
from tests.gateway.test_refusals import refused
from tests.support.cluster import EMBED, QUICK_CHAT, gguf_of
from tests.support.real_engines.tool_caller import TEMPLATE

pytestmark = pytest.mark.real

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "temperature": 0}
ONE_SYSTEM = """\
{%- for message in messages[1:] %}
    {%- if message.role == 'system' %}{{ raise_exception('Only the first may be a system message.') }}{% endif %}
{%- endfor %}
"""


@pytest.fixture(scope="module")
def chat(shared_cache):
    with llama_server(gguf_of(shared_cache, QUICK_CHAT)) as ask:
        yield ask


@pytest.fixture(scope="module")
def caller(shared_cache):
    """The same model, under a template that has tools and thinking."""
    with llama_server(gguf_of(shared_cache, QUICK_CHAT), "--chat-template", ONE_SYSTEM + TEMPLATE) as ask:
        yield ask


@pytest.fixture(scope="module")
def embedder(shared_cache):
    with llama_server(gguf_of(shared_cache, EMBED), "--embeddings") as ask:
        yield ask


def told(ask, path, **body):
    with pytest.raises(httpx.HTTPStatusError) as raised:
        ask(path, **body)
    answer = raised.value.response
    failure = refused(answer.status_code, answer.content, path.removeprefix("/v1").encode())
    assert (failure.cause, failure.error.status) == (Cause.BAD_REQUEST, 400), answer.text
    return str(failure.error)


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


def test_overflows(chat, embedder):
    long = "word " * 600
    start = "This model's maximum context length is 512 tokens. However, your"
    assert told(chat, CHAT, **saying(long), stream=True).startswith(f"{start} messages resulted in 6")
    assert told(embedder, "/v1/embeddings", input=long).startswith(f"{start} input resulted in 602 tokens")


def test_a_model_of_another_task(chat, embedder):
    assert "does not generate text" in told(embedder, CHAT, **HI)
    assert "does not make embeddings" in told(chat, "/v1/embeddings", input="Hi")
    assert "does not rank" in told(embedder, "/v1/rerank", query="a", documents=["b"])
    assert "not empty" in told(embedder, "/v1/embeddings", input=[])


BAD_CALL = {"type": "function", "function": {"name": "a", "arguments": "{bad"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (saying([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]), "not take image"),
        (saying([{"type": "text"}]), "`messages` is not valid"),
        ({"messages": [*HI["messages"], {"role": "system", "content": "a"}]}, "messages: Only the first may"),
        ({"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}, *HI["messages"]]}, "are not JSON"),
        ({"tools": [{"type": "custom"}]}, "`tools` is not valid"),
        ({"response_format": format_of({"type": "nope"})}, "a JSON schema cannot be used"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "both json_schema and grammar"),
        ({"reasoning_format": "nope"}, "Unknown reasoning format"),
        ({"n": 9}, "`n` is more than"),
    ],
)
def test_other_mistakes(caller, fields, words):
    assert words in told(caller, CHAT, **HI | fields)


def answer_to(ask, **fields):
    return ask(CHAT, **adapted(**HI | {"max_tokens": 60} | fields))["choices"][0]["message"]


def test_json_mode_gives_json(chat):
    assert answer_to(chat, response_format={"type": "json_object"}, max_tokens=6)["content"].startswith("{")


@pytest.mark.parametrize("pattern", [r"^\d{3}\-\w\s\S$", r"^[\d\.\-]{2}\/\D\W$"])
def test_a_pattern_with_escapes_is_enforced(chat, pattern):
    message = answer_to(chat, response_format=format_of({"type": "string", "pattern": pattern}))
    assert re.match(pattern, json.loads(message["content"]), re.ASCII)


@pytest.mark.parametrize(
    ("schema", "form"),
    [
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": 76.5, "maximum": 77.5}, "77$"),
        ({"allOf": [{"type": "boolean"}]}, "true|false"),
        ({"type": "array", "maxItems": 0}, r"\[\s*\]"),
        ({"type": "object", "required": ["zebra"]}, r'\{\s*"zebra"'),
        ({"type": "string", "format": "ipv4"}, r'"\d+\.\d+\.\d+\.\d+"'),
        ({"type": "string", "format": "ipv6"}, r'"[0-9a-f]{1,4}:'),
        ({"type": "string", "format": "duration"}, r'"PT?\d'),
        ({"type": "string", "format": "hostname"}, r'"[\w.-]+("|$)'),
        ({"type": "string", "format": "email"}, r'"[\w.+-]+(@|$)'),
    ],
)
def test_a_restated_schema_is_enforced(chat, schema, form):
    """As a completion, which takes its format in another way than a chat."""
    asked = adapted(
        b"/completions", prompt="Hi", max_tokens=25, temperature=0, response_format=format_of(schema)
    )
    assert re.match(form, chat("/v1/completions", **asked)["choices"][0]["text"].strip())


def test_the_chosen_tool_is_called(caller):
    tools = [tool("a"), tool("b", {"code": {"type": "string", "pattern": r"^\d{2}$"}})]
    # So small a model calls a tool only by copying its earlier turns, and would never end its thoughts.
    question = {"role": "user", "content": "Call it."}
    earlier = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "a", "arguments": "{}"}}],
    }
    asked = {"messages": [question, earlier, question, earlier, question], "tools": tools}
    asked |= {"reasoning_format": "none", "parallel_tool_calls": False}
    assert answer_to(caller, **asked)["tool_calls"][0]["function"]["name"] == "a"
    call = answer_to(caller, **asked, tool_choice=named("b"))["tool_calls"][0]["function"]
    assert call["name"] == "b" and json.loads(call["arguments"])["code"].isdigit()


def test_no_effort_turns_thinking_off(caller):
    assert caller("/apply-template", **adapted(**HI, reasoning_effort="none"))["prompt"].endswith("</think>")
    assert "</think>" not in caller("/apply-template", **adapted(**HI, reasoning_effort="low"))["prompt"]


def test_the_grammars_that_are_refused_are_those_that_it_ignores(chat):
    def first_token(grammar):
        return chat(CHAT, **HI, grammar=grammar)["choices"][0]["message"]["content"]

    free = first_token("")
    assert [grammar for grammar in GOOD_GRAMMARS if first_token(grammar) == free] == []
    assert [grammar for grammar in BAD_GRAMMARS if first_token(grammar) != free] == []
