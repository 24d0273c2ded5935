"""A backend's refusals, in the words of the engines and providers, and what the client is told of each."""

import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.gateway.failures import Cause, of_error, of_status
from llmgw.gateway.refusals import lowered_limit
from llmgw.gateway.streams import reported
from tests.gateway.harness import HELLO, route
from tests.gateway.scripted import Whole, event

HEADER = (b"x-llmgw-backend", b"b")
MAXIMUM = "This model's maximum context length is 256 tokens"
LLAMA_OVERFLOW = "request (431 tokens) exceeds the available context size (256 tokens), try increasing it"
OPENAI_OVERFLOW = (
    f"{MAXIMUM}. However, your messages resulted in 431 tokens. Please reduce the length of the messages."
    " (context_length_exceeded)"
)
SGLANG_TOTAL = (
    "Requested token count exceeds the model's maximum context length of 256 tokens. You requested a total of "
    "{total} tokens: {prompt} tokens from the input messages and 200 tokens for the completion."
)
VLLM_LIMIT = (
    "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=256. Please request fewer"
)
SGLANG_LIMIT = "max_completion_tokens is too large: 32000.This model supports at most 256 completion tokens."
RAISED = (
    "\n------------\nWhile executing CallExpression at line 1, column 87 in source:\n...raise_exception('Sys"
    "\n     ^\nError: Jinja Exception: Roles must alternate."
)
NO_PARSER = "Unable to generate parser for this template. Automatic parser generation failed: "


def body(message, **more):
    return json.dumps({"error": {"message": message, **more}}).encode()


def backend(is_replica=True):
    return SimpleNamespace(name="b", header=HEADER, is_replica=is_replica)


def refused(status, text, path=b"", is_replica=True):
    return of_status(backend(is_replica), SimpleNamespace(status=status, headers={}), text, path)


def each_way(status, message, **more):
    """As a status in OpenAI's, SGLang's and Anthropic's shape, and inside a stream."""
    fields = {"message": message, "code": status, **more}
    shapes = [{"error": fields}, {"object": "error", **fields}, {"type": "error", "error": fields}]
    failures = [refused(status, json.dumps(shape).encode()) for shape in shapes]
    return [*failures, of_error(backend(), reported(fields))]


def anthropic_words(error):
    said = json.loads(error.anthropic_body())["error"]
    assert said["type"] == "invalid_request_error"
    return said["message"]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, LLAMA_OVERFLOW),
        (400, "input (431 tokens) is larger than the max context size (256 tokens). skipping"),
        (500, "input (431 tokens) is too large to process. increase it (current batch size: 256)"),
        (400, f"{MAXIMUM}. However, your prompt contains 431 input tokens, which exceeds this limit"),
        (400, f"{MAXIMUM}. However, your request has 431 input tokens."),
        (400, "The decoder prompt (length 431) is longer than the maximum model length of 256. Make sure"),
        (400, "Input length (431) exceeds model's maximum context length (256)."),
        (400, "The input (431 tokens) is longer than the model's context length (256 tokens)."),
        (400, "Input length (431 tokens) exceeds the maximum allowed length (256 tokens). Use a shorter"),
        (
            400,
            "Multimodal prompt is too long after expanding multimodal tokens. After len(x)=9 => 431 >= 256.",
        ),
        (400, OPENAI_OVERFLOW),
        (400, f"{MAXIMUM}, however you requested 431 tokens (431 in your prompt; 0 for the completion)."),
        (
            400,
            "Input tokens exceed the configured limit of 256 tokens. Your messages resulted in 431 tokens.",
        ),
        (400, "prompt is too long: 431 tokens > 256 maximum"),
    ],
)
def test_an_overflow_has_each_apis_own_code_and_words(status, message):
    for failure in each_way(status, message):
        error = failure.error
        assert (failure.cause, error.status, error.headers) == (Cause.BAD_REQUEST, 400, [HEADER])
        assert json.loads(error.openai_body())["error"] == {
            "message": OPENAI_OVERFLOW,
            "type": "invalid_request_error",
            "param": "messages",
            "code": "context_length_exceeded",
        }
        assert anthropic_words(error) == "prompt is too long: 431 tokens > 256 maximum"
    assert lowered_limit(body(message)) is None


@pytest.mark.parametrize("counted", ["at least 257 input tokens", "90000 characters (more than 4096"])
def test_an_overflow_that_was_not_counted_to_its_end(counted):
    text = body(f"{MAXIMUM}. However, your prompt contains {counted}")
    error = refused(400, text, b"/embeddings").error
    assert "your input resulted in at least 257 tokens" in str(error) and error.param == "input"
    assert anthropic_words(error) == "prompt is too long: 257 tokens > 256 maximum"
    assert lowered_limit(text) is None


def test_a_prompt_that_fills_the_context_is_over_the_maximum():
    error = refused(400, body(LLAMA_OVERFLOW.replace("431", "256"))).error
    assert anthropic_words(error) == "prompt is too long: 256 tokens > 255 maximum"


def test_an_overflow_is_known_by_its_code_alone():
    for failure in each_way(400, "Too much.", code="context_length_exceeded"):
        assert failure.error.code == "context_length_exceeded"
        assert anthropic_words(failure.error).startswith("prompt is too long")


@pytest.mark.parametrize(
    ("message", "limit", "where_one_is_needed"),
    [
        (SGLANG_TOTAL.format(total=300, prompt=100), 156, 156),
        (SGLANG_TOTAL.format(total=456, prompt=256), None, None),
        (SGLANG_LIMIT, 0, 256),
        (VLLM_LIMIT, 0, 256),
        (f"{MAXIMUM}. However, you requested 200 output tokens and your prompt contains 100 input", 156, 156),
        (
            f"{MAXIMUM}. However, you requested 200 output tokens and your prompt contains at least 57",
            0,
            None,
        ),
        (f"'max_tokens' or 'x' is too large: 200. {MAXIMUM} and your request has 100 input tokens", 156, 156),
        (
            f"{MAXIMUM}. However, you requested 300 tokens (70 in the messages, 30 in the functions, and 200 in "
            "the completion).",
            156,
            156,
        ),
        (
            "max_tokens is too large: 32000. This model supports at most 4096 completion tokens, whereas you",
            4096,
            4096,
        ),
        ("input length and `max_tokens` exceed context limit: 100 + 200 > 256, decrease", 156, 156),
        ("truncate_prompt_tokens=300 cannot be greater than max_model_len = 256.", None, None),
        ("max_tokens must be at least 1, got 0.", None, None),
    ],
)
def test_the_limit_with_which_to_ask_again(message, limit, where_one_is_needed):
    for text in (body(message), json.dumps({"object": "error", "message": message}).encode()):
        assert (lowered_limit(text), lowered_limit(text, needs_limit=True)) == (limit, where_one_is_needed)


@pytest.mark.parametrize(
    ("status", "message", "told"),
    [
        (500, "the current context does not logits computation. skipping", "does not generate text"),
        (501, "The model does not support Chat Completions API", "does not generate text"),
        (501, "This server does not support embeddings. Start it with", "does not make embeddings"),
        (400, "This model does not appear to be an embedding model by default.", "does not make embeddings"),
        (501, "This server does not support reranking. Start it with", "does not rank"),
        (500, "tools param requires --jinja flag", "cannot call tools"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice and', "cannot call tools"),
        (400, 'tool_choice=function "f" requires --tool-call-parser to be set', "cannot call tools"),
        (500, "image input is not supported - hint: if this is unexpected", "does not take image input"),
        (400, "At most 0 image(s) may be provided in one prompt.", "does not take image input"),
        (400, "/var/weights is not a multimodal model", "does not take image, audio or video"),
        (400, "Model only supports text input; received", "does not take image, audio or video"),
        (500, "Failed to load image or audio file", "cannot be read"),
        (500, RAISED, "template refuses these messages: Roles must alternate."),
        (400, NO_PARSER + RAISED, "template refuses these messages: Roles must alternate."),
        (
            400,
            NO_PARSER + "JSON schema conversion failed:\nUnrecognized {}",
            "cannot be used: Unrecognized {}",
        ),
        (500, "[json.exception.type_error.302] type must be string, but is number", "must be string"),
        (500, "'messages' is required", "'messages' is required"),
        (500, f"Failed to parse messages: Missing 'role' in message: {LLAMA_OVERFLOW}", "Missing 'role'"),
    ],
)
def test_the_callers_mistake_is_a_400_that_says_so(status, message, told):
    for failure in each_way(status, message):
        error = failure.error
        assert (failure.cause, error.status, error.code) == (Cause.BAD_REQUEST, 400, "invalid_request")
        assert told in str(error) and told in anthropic_words(error)


@pytest.mark.parametrize(
    "message",
    [
        "Compute error.",
        "Context size has been exceeded.",
        "Failed to parse input at pos 12: <tool_call>",
        "[json.exception.type_error.316] invalid UTF-8 byte at index 3: 0xE2",
        "[json.exception.parse_error.101] parse error at line 1, column 9: unexpected end of input",
        "EngineCore encountered an issue. See stack trace (above) for the root cause.",
        f"Internal server error: {LLAMA_OVERFLOW}",
    ],
)
def test_a_fault_of_the_engine_stays_one(message):
    for failure in each_way(500, message):
        assert failure.cause is Cause.UNCLEAR and failure.error.status >= 500


def test_a_route_that_a_replica_lacks_is_the_callers_mistake():
    for text in (b'{"detail": "Not Found"}', body("Not Found")):
        assert refused(404, text).error.status == 400
        assert refused(404, text, is_replica=False).error.status == 404


@given(st.binary() | st.builds(body, st.text() | st.none() | st.lists(st.integers()), type=st.just([])))
def test_any_other_refusal_keeps_its_status(text):
    assert lowered_limit(text) is None
    assert refused(422, text).error.status == 422


@pytest.mark.parametrize("in_stream", [False, True])
def test_the_official_clients_see_an_overflow(gateway, script, in_stream):
    gateway.serve(route("chat", script.backend(), script.backend()))
    error = {"error": {"code": 400, "message": LLAMA_OVERFLOW}}
    script.answers += [[event(error) if in_stream else Whole(error, 400)]] * 2
    asked = {"model": "chat", "messages": HELLO, "stream": True}
    with pytest.raises(openai.BadRequestError) as raised:
        gateway.client.chat.completions.create(**asked)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 431 tokens > 256 maximum"):
        gateway.anthropic.messages.create(max_tokens=9, **asked)
    assert len(script.seen) == 2
