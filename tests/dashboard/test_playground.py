"""The playground against a stand-in for the gateway, for the answers that a real one seldom gives."""

import json
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse, Response

from llmgw.config.gateway import GatewaySettings, GatewayTls
from tests.dashboard.browser import served
from tests.dashboard.reading import MARKUP
from tests.gateway.harness import localhost_certificate
from tests.support import stored
from tests.support.admin import Listener
from tests.support.cluster import free_port

ASKED = {"model": "m", "messages": json.dumps([{"role": "user", "content": "Hi"}])}
WORD = json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
NOT_YET = JSONResponse({"error": {"message": "unknown key"}}, 401)


def stream(*events):
    return Response("".join(f"data: {event}\n\n" for event in events), headers={"x-llmgw-replica": "m-1"})


def answering(*answers):
    left = list(answers)

    async def gateway(scope, receive, send):
        await receive()
        await left.pop(0)(scope, receive, send)

    return gateway


async def chat(state, url, tls=None, **fields):
    await state.store.write(stored.add_model)
    settings = {"listen": url.removeprefix("http://"), "gateway": GatewaySettings(tls=tls)}
    browser = await Listener(replace(state, config=state.config.model_copy(update=settings))).browser()
    answer = await browser.post("/admin/playground", data=ASKED | fields)
    return (
        [json.loads(line) for line in answer.text.splitlines()] if answer.is_success else answer.status_code
    )


async def test_a_new_key_is_waited_for_and_tls_trusts_only_the_configured_certificate(state, tmp_path):
    pairs = []
    for name in ("own", "other"):
        (tmp_path / name).mkdir()
        key, certificate = localhost_certificate(tmp_path / name)
        pairs.append(GatewayTls(key=key, certificate=certificate))
    own, other = pairs
    gateway = answering(NOT_YET, NOT_YET, stream(WORD, '{"usage": {"completion_tokens": 1}}', "[DONE]"))
    with served(gateway, ssl_keyfile=own.key, ssl_certfile=own.certificate) as url:
        assert "CERTIFICATE_VERIFY_FAILED" in (await chat(state, url, other))[0]["error"]
        assert await chat(state, url, own) == [
            {"text": MARKUP},
            {"done": True, "tokens": 1, "replica": "m-1"},
        ]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (JSONResponse({"error": {"message": "no replica serves"}}, 503), "answers 503: no replica serves"),
        (stream(WORD, '{"error": {"message": "the engine died"}}'), "the engine died"),
        (stream(WORD, "[1]"), "not a stream of chat completions"),
    ],
)
async def test_a_failure_is_told_in_words(state, answer, error):
    with served(answering(answer)) as url:
        assert error in (await chat(state, url))[-1]["error"]


async def test_a_gateway_that_is_away_is_named_and_a_bad_request_is_refused(state):
    closed = f"127.0.0.1:{free_port()}"
    assert f"{closed} does not answer" in (await chat(state, closed))[0]["error"]
    assert await chat(state, closed, model="nothing") == 404
    assert await chat(state, closed, messages="[") == 400
