"""Each API's shapes and counts."""

import json
import time

import anthropic
import openai
import pytest

from tests.gateway.harness import HELLO, KEY, entry, route, text_of
from tests.gateway.scripted import DONE, DROP, HANG, Whole, chunk, counts, event, typed
from tests.support.waiting import until

TOKENS = {"input_tokens": 5, "output_tokens": 3}
MESSAGE = {"id": "m", "role": "assistant", "content": [], "usage": {"input_tokens": 2, "output_tokens": 1}}
MESSAGE["usage"]["cache_read_input_tokens"] = 3
MESSAGES = [
    typed("message_start", message=MESSAGE),
    typed("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    typed("content_block_delta", index=0, delta={"type": "text_delta", "text": "é"}),
    typed("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 3}),
    typed("message_stop"),
]
RESPONSES = [
    typed("response.created", response={"usage": None}, sequence_number=0),
    typed("response.output_text.delta", delta="é", sequence_number=1),
    typed("response.completed", response={"usage": TOKENS}, sequence_number=2),
]


def test_every_api_passes_unknown_fields_under_an_alias_and_is_counted(gateway, script):
    large = {"data": ["x" * 3 * 2**20], "usage": counts(5, 0)}
    apis = [
        ("chat/completions", {"usage": counts(5, 3)}, 5, 3),
        ("completions", {"usage": counts(5, 3)}, 5, 3),
        ("embeddings", large, 5, 0),
        ("rerank", {"usage": {"total_tokens": 5}, "results": large["data"]}, 5, 0),
        ("responses", {"usage": TOKENS | {"input_tokens_details": {"cached_tokens": 4}}}, 5, 3),
        ("messages", MESSAGE, 5, 1),
    ]
    backend = script.backend()
    gateway.serve(*(route(path, backend, aliases=[f"my/{path}"]) for path, *_ in apis))
    more = {"tools": [{"a": None}], "messages": [{"content": [{"image_url": "data:,"}]}], "new": 1.5}
    for path, answer, *_ in apis:
        script.answers.append([Whole(answer)])
        got = gateway.http.post(f"/v1/{path}?beta=true", json={"model": f"my/{path}", **more})
        assert got.json() == answer
        assert (script.seen[-1].path, script.seen[-1].body) == (f"/v1/{path}", {"model": path, **more})
    assert KEY not in str(script.seen)
    for path, _, prompt, completion in apis:
        assert gateway.counted(path) == ({"ok": 1}, prompt, completion)


@pytest.mark.parametrize("path", ["messages/batches", "responses/1", "chat/completions/../../slots"])
def test_no_other_route_reaches_a_backend(gateway, script, path):
    gateway.serve(route("chat", script.backend()))
    head = f'POST /v1/{path} HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: 16\r\n\r\n{{"model":"chat"}}'
    with gateway.raw(head.encode()) as sock:
        assert sock.recv(12) == b"HTTP/1.1 404"
    assert not script.seen


def test_streams_are_counted_however_they_are_split_and_as_far_as_they_got(gateway, script):
    chunks = [chunk("é"), chunk(finish="stop"), chunk(usage=counts(5, 3)), DONE]
    timings = {"cache_n": 4, "prompt_n": 1, "predicted_n": 2}
    cases = [
        ("chat/completions", None, chunks, ("ok", 5, 3)),
        ("responses", None, RESPONSES, ("ok", 5, 3)),
        ("messages", None, MESSAGES, ("ok", 5, 3)),
        ("chat/completions", "vllm", [chunk("é", usage=counts(5, 2)), HANG], ("aborted", 5, 2)),
        ("chat/completions", "llamacpp", [chunk("é", timings=timings), HANG], ("aborted", 5, 2)),
        ("messages", None, [*MESSAGES[:3], HANG], ("aborted", 5, 1)),
        # Nobody tells the prompt's length here. Its 73 bytes count, and its image does not.
        ("chat/completions", None, [chunk("a"), chunk("é"), HANG], ("aborted", 19, 2)),
    ]
    gateway.serve(*(route(f"m{n}", script.backend(case[1])) for n, case in enumerate(cases)))
    for n, (path, _, steps, _) in enumerate(cases):
        sent = b"".join(step for step in steps if step is not HANG).replace(b"\n", b"\r\n")
        script.answers.append([sent[at : at + 1] for at in range(len(sent))] + [HANG])
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 1000}}
        messages = [{"role": "user", "content": [image]}]
        body = {"model": f"m{n}", "stream": True, "messages": messages}
        with gateway.http.stream("POST", f"/v1/{path}", json=body) as answer:
            lines = answer.iter_lines()
            assert any("é" in line for line in lines)
            if HANG not in steps:
                assert list(lines)
    until(lambda: all(seen.left for seen in script.seen), "every backend to be left")
    for n, (*_, (outcome, prompt, completion)) in enumerate(cases):
        assert gateway.counted(f"m{n}") == ({outcome: 1}, prompt, completion)


@pytest.mark.parametrize("engine", [None, "vllm", "sglang", "llamacpp"])
def test_a_client_sees_only_the_counts_that_it_asked_for(gateway, script, engine):
    gateway.serve(route("chat", script.backend(engine)))
    running = {None: {}, "llamacpp": {"timings": {"predicted_n": 1}}}.get(engine, {"usage": counts(5, 1)})
    plain, usage = chunk("a") + chunk(finish="stop"), chunk(usage=counts(5, 1))
    for options, expected in ((None, plain), ({"include_usage": True}, plain + usage)):
        script.answers.append([chunk("a", **running), chunk(finish="stop"), usage, DONE])
        body = {"model": "chat", "stream": True} | ({"stream_options": options} if options else {})
        assert gateway.http.post("/v1/chat/completions", json=body).content == expected + DONE
        asked = script.seen[-1].body
        assert asked["stream_options"].pop("include_usage") is True
        assert asked["stream_options"] == ({"continuous_usage_stats": True} if "usage" in running else {})
        assert asked.get("timings_per_token", False) is (engine == "llamacpp")


def test_an_endpoint_that_refuses_stream_options_is_asked_without_them(gateway, script):
    gateway.serve(route("chat", script.backend()))
    script.answers += [[Whole({"detail": "stream_options: extra"}, 422)], [chunk("a", finish="stop"), DONE]]
    assert text_of(gateway.chat(stream=True)) == "a"
    assert "stream_options" not in script.seen[1].body


def test_anthropics_client_lists_models_and_raises_its_own_errors(gateway, script):
    client = gateway.anthropic
    gateway.serve(route("org/m:1", script.backend(), aliases=["short"]), route("empty"))
    assert [model.id for model in client.models.list(limit=2)] == ["org/m:1", "empty", "short"]
    assert client.models.retrieve("org/m:1").created_at.timestamp() == 7
    assert gateway.client.models.retrieve("short").id == "short"
    script.answers.append([Whole({"error": {"message": "too long", "code": 400}}, 400)])
    for key, model, status, kind, words in [
        (KEY, "short", 400, "invalid_request_error", "too long"),
        ("wrong", "short", 401, "authentication_error", "unknown or revoked"),
        (KEY, "shirt", 404, "not_found_error", "did you mean short"),
        (KEY, "empty", 503, "overloaded_error", "cannot answer now"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=words) as caught:
            client.with_options(api_key=key).messages.create(model=model, max_tokens=1, messages=HELLO)
        body = caught.value.body
        assert (caught.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)


@pytest.mark.parametrize("end", [[DROP], [], [event({"error": {"message": "dead", "code": 500}})]])
def test_a_cut_stream_makes_each_official_client_raise(gateway, script, end):
    gateway.serve(*(route(name, script.backend()) for name in "ab"))
    script.answers += [MESSAGES[:3] + end, RESPONSES[:2] + end]
    with gateway.anthropic.messages.stream(model="a", max_tokens=9, messages=HELLO) as stream:
        assert next(stream.text_stream) == "é"
        with pytest.raises(anthropic.APIStatusError, match="failed before its answer was complete"):
            stream.until_done()
    stream = gateway.client.responses.create(model="b", input="x", stream=True)
    assert [next(stream).sequence_number, next(stream).delta] == [0, "é"]
    with pytest.raises(openai.APIError, match="failed before its answer was complete"):
        next(stream)


def test_a_refusal_in_a_streams_first_event_becomes_its_status(gateway, script):
    gateway.serve(route("chat", script.backend()))
    script.answers.append([b": ping\n\n", event({"error": {"message": "too long", "code": 400}}), DONE])
    with pytest.raises(openai.BadRequestError, match="too long"):
        gateway.chat(stream=True)


def test_a_key_sees_and_uses_only_its_models_and_only_until_it_expires(gateway, script):
    backend = script.backend()
    keys = [entry(KEY, models=["nick"], expires_at=time.time() + 3600), entry("old", expires_at=86400)]
    gateway.serve(route("mine", backend, aliases=["nick"]), route("secret", backend), keys=keys)
    assert [model.id for model in gateway.client.models.list()] == ["mine", "nick"]
    assert gateway.post("mine").status_code == 200
    for ask in (gateway.chat, gateway.client.models.retrieve):
        with pytest.raises(openai.PermissionDeniedError, match="may not use"):
            ask("secret")
    assert "secret" not in gateway.post("secrt").text
    with pytest.raises(openai.AuthenticationError, match="expired at 1970-01-02"):
        gateway.client.with_options(api_key="old").completions.create(model="mine", prompt="x")
    assert len(script.seen) == 1
    assert gateway.counted("secret") == ({"rejected": 1}, 0, 0)


def test_a_key_that_is_revoked_while_its_body_arrives_is_refused(gateway, script):
    gateway.serve(route("chat", script.backend()))
    body = json.dumps({"model": "chat"})
    head = f"POST /v1/messages HTTP/1.1\r\nx-api-key: {KEY}\r\nexpect: 100-continue\r\n"
    with gateway.raw(f"{head}content-length: {len(body)}\r\n\r\n".encode()) as sock:
        assert sock.recv(100).startswith(b"HTTP/1.1 100")
        gateway.serve(route("chat", script.backend()), keys=())
        sock.sendall(body.encode())
        assert sock.recv(12) == b"HTTP/1.1 401"
