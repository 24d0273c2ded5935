"""llama.cpp fetches any URL in a prompt once it has a projector, so the gateway sends it none."""

import json

import openai
import pytest

from llmgw.gateway import media
from llmgw.gateway.body import Body
from tests.gateway.harness import route, text_of
from tests.gateway.scripted import DONE, chunk

URL = "http://127.0.0.1/a.png"
LINKED = {"type": "image", "source": {"type": "url", "url": URL}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/chat/completions", {"messages": said({"type": "image_url", "image_url": {"url": URL}})}),
        ("/responses", {"input": said({"type": "input_image", "image_url": URL})}),
        ("/messages", {"messages": said(LINKED)}),
        (
            "/messages",
            {"messages": [CALL, *said({"type": "tool_result", "tool_use_id": "c", "content": [LINKED]})]},
        ),
    ],
)
def test_a_link_to_an_image_never_reaches_llamacpp(gateway, script, path, prompt):
    gateway.serve(route("chat", script.backend("llamacpp")))
    with pytest.raises(openai.BadRequestError, match="fetches no URLs"):
        gateway.client.post(path, body={"model": "chat", **prompt}, cast_to=object)
    assert script.seen == []


@pytest.mark.parametrize(("engine", "image"), [("llamacpp", "data:image/png;base64,AAAA"), ("vllm", URL)])
def test_other_images_and_links_in_text_pass(gateway, script, engine, image):
    gateway.serve(route("chat", script.backend(engine)))
    script.answers += [[chunk("a", finish="stop"), DONE]]
    messages = said({"type": "text", "text": URL}, {"type": "image_url", "image_url": {"url": image}})
    assert (
        text_of(gateway.client.chat.completions.create(model="chat", messages=messages, stream=True)) == "a"
    )


@pytest.mark.parametrize(("plain", "escaped"), [("http", "\\u0068ttp"), ("image_url", "image\\u005furl")])
def test_a_link_is_found_however_its_json_is_spelt(plain, escaped):
    body = json.dumps({"model": "chat", "messages": said({"type": "image_url", "image_url": {"url": URL}})})
    assert media.refusal(Body(body.replace(plain, escaped).encode())).status == 400
