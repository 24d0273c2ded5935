"""What an open request holds of its key's tokens."""

import base64
import json
import random

import pytest

from llmgw.gateway.body import parse_body
from llmgw.gateway.estimate import estimated_prompt, held_tokens
from llmgw.relay.errors import ApiError
from tests.gateway.seats import Seats, body, chat, key

WORDS = "word " * 10_000
NOISE = base64.b64encode(random.Random(1).randbytes(30_000)).decode()
URL = f"data:image/png;base64,{NOISE}"
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
SOURCE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": NOISE}}


def request(**fields):
    return json.dumps({"model": "chat", **fields}, ensure_ascii=False).encode()


LARGE = {
    "the word base64": body("base64 " + WORDS),
    "text like a data URL": body(URL),
    "text after an image": body([IMAGE, {"type": "text", "text": WORDS}]),
    "an image's field in a text part": body([IMAGE | {"type": "text"}]),
    "an image in a tool's arguments": body([{"type": "tool_use", "input": {"content": [IMAGE]}}]),
    "a document of text": body([{"type": "document", "source": {"type": "text", "data": "base64" + WORDS}}]),
    "many small images": body([{"type": "image_url", "image_url": {"url": "data:,"}}] * 10),
    "short words": body("a " * 10_000),
    "digits": body("7" * 10_000),
    "Hindi": request(prompt="\u0915" * 10_000),
    "escaped Korean": body("\ud55c" * 10_000),
    "token ids": request(prompt=[1] * 10_000),
    "lists of token ids": request(input=[[1] * 100] * 100),
    "many choices": body("Hi", n=20, max_tokens=500),
    "many prompts": request(prompt=["Hi"] * 20, max_tokens=500),
    "a query for each document": request(query="word " * 500, documents=["a"] * 20),
    "a template's arguments": body("Hi", chat_template_kwargs={"base64": WORDS}),
}


@pytest.mark.parametrize("kind", LARGE)
async def test_an_open_request_of_10000_tokens_fills_a_limit_of_10000(kind):
    seats = Seats(chat("x"), key(tpm=10_000))
    seats.admit(body=LARGE[kind])
    with pytest.raises(ApiError, match="10000 tokens a minute"):
        seats.admit(body=LARGE[kind])


SMALL = {
    "an image": body([IMAGE]),
    "Anthropic's image": body([SOURCE]),
    "an image from a tool": body([{"type": "tool_result", "content": [SOURCE]}]),
    "an image for Responses": request(input=[{"content": [{"type": "input_image", "image_url": URL}]}]),
    "sound": body([{"type": "input_audio", "input_audio": {"data": NOISE, "format": "wav"}}]),
    "prose": body("The rack in the third row draws more power than its feed allows. " * 70),
    "escaped Korean": body("\ud55c" * 700),
    "token ids": request(prompt=[123_456] * 1000),
    "a generous maximum": body("Hi", max_tokens=32_000),
}


@pytest.mark.parametrize("kind", SMALL)
def test_a_request_of_about_1000_tokens_holds_no_more_than_half_again(kind):
    assert 1000 <= sum(held_tokens(parse_body(SMALL[kind]))) <= 1500


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"type": [], "content": [{"type": {}}, {"type": "file", "file": 1}, None]}]},
        {"input": "base64", "n": -1, "max_tokens": "many", "query": 1, "documents": {}},
        {"prompt": [[]], "n": 1e300, "suffix": "\xe9", "top_p": [10**30]},
    ],
)
def test_fields_of_the_wrong_shape_are_left_for_the_engine_to_refuse(fields):
    asked = parse_body(json.dumps({"model": "base64", **fields}).encode())
    assert min(held_tokens(asked)[0], estimated_prompt(asked)) > 0


async def test_a_prompt_that_no_backend_counted_keeps_its_estimate():
    seats, digits = Seats(chat("x"), key(tpm=10_000)), parse_body(LARGE["digits"])
    seats.admit(body=digits).close("aborted", estimated_prompt(digits), 0, estimated=True)
    with pytest.raises(ApiError, match="10000 tokens a minute"):
        seats.admit()


def test_the_usage_leaves_out_images_but_not_text_that_looks_like_one():
    assert estimated_prompt(parse_body(body([IMAGE]))) < 50
    assert estimated_prompt(parse_body(body(URL))) > 10_000
