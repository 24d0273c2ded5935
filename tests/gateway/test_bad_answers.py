"""What a backend sends with status 200 that is no answer, and answers that must not be joined."""

import json
import threading
import time

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.gateway import endpoints
from llmgw.gateway.apis import APIS
from llmgw.gateway.backends import for_endpoint
from llmgw.gateway.validity import Brackets
from llmgw.proto.routes import EndpointBackend
from tests.gateway.harness import HELLO, free_port, route, text_of
from tests.gateway.scripted import DONE, DROP, Whole, chunk, typed
from tests.gateway.test_faults import request

PAGE, CUT = b"<!DOCTYPE html><h1>Sign in</h1>", b'{"choices": [{"message": {"content": "Hel'
FLAT_ERROR = b'{"object": "error", "message": "[0] failed", "code": 500}'
PROMPTS = {b"/v1/responses": {"input": "x"}, b"/v1/messages": {"messages": HELLO}}
BODIES = [PAGE, b"", b"\n", CUT, b"OK", b"null", b"{}", b"[]", b'{"error": {"message": "overloaded"}}']
BODIES += [b'{"detail": "Not Found"}', b'{"status": "ok"}', b'{"choices": []}', FLAT_ERROR]
GOOD = [chunk("b", finish="stop"), DONE]


@pytest.mark.parametrize("engine", [None, "vllm"])
@pytest.mark.parametrize("stream", [False, True])
def test_no_api_passes_on_a_page_an_empty_body_or_cut_json(gateway, script, engine, stream):
    gateway.serve(route(model := f"bad-{engine}-{stream}", script.backend(engine)))
    script.recovered = True
    for path in APIS:
        for body in BODIES:
            script.answers[:] = [[Whole(body)]]
            answer = gateway.http.post(
                path.decode(), json={"model": model, "stream": stream, **PROMPTS.get(path, {})}
            )
            assert answer.status_code == 502, (path, body)
            assert "Sign in" not in answer.text and answer.json()["error"]["message"]
    count = len(APIS) * len(BODIES)
    assert gateway.counted(model, count) == ({"failed": count}, 0, 0)


@pytest.mark.parametrize(
    ("stream", "bad"),
    [
        (False, [Whole(PAGE)]),
        (False, [Whole(PAGE * 100_000)]),
        (False, GOOD),
        (False, [Whole({"choices": [{"message": {"content": "ha"}, "finish_reason": "abort"}]})]),
        (True, [Whole({"choices": [{}]})]),
        (True, [b"data: %b\n\n" % FLAT_ERROR, DONE]),
        (True, [DONE]),
        (True, [b"data: %b\n\n" % CUT, DONE]),
        (True, [b"data: %b\n\n" % PAGE, DONE]),
    ],
    ids=range(9),
)
def test_another_backend_answers_and_the_bad_one_is_left_out(gateway, script, stream, bad):
    gateway.serve(route("chat", script.backend(), script.backend()))
    script.answers += [bad, GOOD if stream else [Whole({"choices": "good"})]]
    answer = gateway.post(stream=stream)
    assert answer.content == (b"".join(GOOD) if stream else b'{"choices": "good"}')
    good = script.seen[1].backend
    assert {gateway.post().headers["x-llmgw-replica"] for _ in range(3)} == {good} != {script.seen[0].backend}


def test_a_cut_event_in_mid_stream_is_continued_or_reported(gateway, script):
    gateway.serve(
        route("chat", script.backend("llamacpp"), script.backend("llamacpp")), route("m", script.backend())
    )
    script.answers += [[chunk("a") + b"data: %b\n\n" % CUT + DONE], GOOD]
    assert text_of(gateway.chat(stream=True)) == "ab"
    script.answers.append([typed("message_start"), b"data: %b\n\n" % CUT, typed("message_stop")])
    text = gateway.http.post("/v1/messages", json={"model": "m", "stream": True}).text
    assert "event: error" in text and "message_stop" not in text


@pytest.mark.parametrize("framed", [True, False])
def test_an_answer_too_large_to_hold_breaks_off_if_it_is_cut(gateway, script, framed):
    gateway.serve(route("chat", script.backend()))
    whole = json.dumps({"data": ['}]"\\'] * 300_000}).encode()
    script.answers += [[Whole(whole, framed=framed)], [Whole(whole[:-1], framed=framed)]]
    assert gateway.post().content == whole
    with pytest.raises(httpx.RemoteProtocolError):
        gateway.post()


def test_a_proxy_that_speaks_http_1_0_can_tell_that_an_answer_was_cut(gateway, script):
    gateway.serve(route("chat", script.backend()))
    script.answers.append([Whole(b'{"data": [' + b"1," * 2**20)])
    with (
        gateway.raw(request().replace(b"HTTP/1.1", b"HTTP/1.0")) as sock,
        pytest.raises(ConnectionResetError),
    ):
        while sock.recv(2**20):
            pass


@given(st.dictionaries(st.text('{}[]"\\a'), st.lists(st.text('{}[]"\\a'))), st.integers(1, 5))
def test_brackets_close_only_at_the_end_however_the_text_is_split(value, step):
    text, brackets = json.dumps(value).encode(), Brackets()
    for at in range(0, len(text), step):
        assert not brackets.closed
        brackets.feed(text[at : at + step])
    assert brackets.closed


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", b'{"choices": [{"logprobs": -Infinity}]}'),
        (
            "responses",
            b'{"object": "response", "status": "failed", "output": [], "error": {"code": "server_error"}}',
        ),
        ("completions", b'[{"choices": [{"text": "a"}]}, {"choices": [{"text": "b"}]}]'),
        ("embeddings", b'{"embeddings": [[0.5]]}'),
        ("rerank", b'[{"index": 0, "score": 1}]'),
    ],
)
def test_an_unusual_answer_that_clients_can_read_passes(gateway, script, path, body):
    gateway.serve(route("chat", script.backend()))
    script.answers.append([Whole(body)])
    assert gateway.http.post(f"/v1/{path}", json={"model": "chat"}).content == body


def test_embeddings_that_would_not_be_json_are_refused_before_a_backend_computes_them(gateway, script):
    gateway.serve(route("chat", script.backend()))
    answer = gateway.http.post("/v1/embeddings", json={"model": "chat", "encoding_format": "bytes"})
    assert (answer.status_code, script.seen) == (400, [])
    assert "base64" in answer.json()["error"]["message"]


def test_a_stream_with_the_wrong_content_type_or_with_pings_that_are_not_json_passes(gateway, script):
    gateway.serve(route("chat", script.backend()))
    ping = b"event: ping\r\ndata: 2024-01-01 00:00:00\r\n\r\n"
    script.answers += [[Whole(b"".join(GOOD))], [ping, chunk("a"), ping, *GOOD]]
    answer = gateway.post(stream=True)
    assert (answer.content, answer.headers["content-type"]) == (b"".join(GOOD), "text/event-stream")
    assert text_of(gateway.chat(stream=True)) == "ab"


def cut_during_an_update(gateway, script, first, *later):
    gateway.serve(route("chat", first))
    updated = threading.Event()
    script.answers[:] = [[chunk("a"), updated, DROP], GOOD]
    stream = gateway.chat(stream=True)
    gateway.serve(route("chat", *later))
    updated.set()
    return text_of(stream)


def test_only_a_replica_of_the_same_version_continues_a_stream(gateway, script):
    first, old, new = (script.backend("llamacpp", version=version) for version in "112")
    assert cut_during_an_update(gateway, script, first, new, old) == "ab"
    assert script.seen[-1].backend == old.id
    with pytest.raises(openai.APIError, match="no other replica runs the version"):
        cut_during_an_update(gateway, script, first, new)
    assert new.id not in [seen.backend for seen in script.seen]


def test_an_endpoint_that_replaces_another_does_not_continue_its_stream(gateway, script):
    script.owner, first = "llamacpp", script.backend()
    for later in (script.backend(), first.model_copy(update={"model": "newer"}), script.backend("llamacpp")):
        with pytest.raises(openai.APIError, match="no other replica runs the version"):
            cut_during_an_update(gateway, script, first, later)
    assert len(script.seen) == 3


def test_any_version_may_answer_a_stream_that_has_had_no_token(gateway, script):
    gateway.serve(route("chat", *(script.backend("llamacpp", version=version) for version in "12")))
    script.answers += [[chunk(delta={"role": "assistant"}), DROP], GOOD]
    assert text_of(gateway.chat(stream=True)) == "b"


async def test_a_check_tells_a_broken_endpoint_from_one_that_only_lists_no_models(script):
    backend = for_endpoint(script.backend(), 3)
    for status, body, problem in [
        *((status, b"", "") for status in (200, 403, 404, 501)),
        (401, b"", "it answered 401; check the model's `api_key`"),
        (502, PAGE, "it answered 502"),
        (200, PAGE, "it answered with a web page; check its URL"),
    ]:
        script.listing = Whole(body, status)
        assert await endpoints.check(backend) == problem
    backend.served(time.monotonic())
    assert not await endpoints.check(backend)
    assert await endpoints.check(
        for_endpoint(EndpointBackend(id="e", url=f"http://127.0.0.1:{free_port()}"), 3)
    )
