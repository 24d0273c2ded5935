"""Responses and Messages on backends that are asked for chats."""

import json

import anthropic
import openai
import pytest

from tests.clients.schema import events_of
from tests.gateway import codex_replay
from tests.gateway.harness import HELLO, KEY, route
from tests.gateway.scripted import DONE, DROP, HANG, Whole, chunk, counts
from tests.support.waiting import until


def completion(text="hello", **usage):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return Whole({"choices": [choice], "usage": counts(5, 2) | usage})


def refusal(message, status=400):
    return Whole({"error": {"message": message}}, status)


def test_only_what_a_backend_lacks_is_translated(gateway, script):
    gateway.serve(
        route("chat-only", script.backend(), apis=["chat"]),
        route("no-messages", script.backend(), apis=["chat", "responses"]),
        route("all", script.backend()),
        route("replica", script.backend("vllm")),
    )
    asked = {}
    for model in ("chat-only", "no-messages", "all", "replica"):
        script.answers += [[completion()], [completion()]]
        gateway.http.post("/v1/responses", json={"model": model, "input": "x"}).raise_for_status()
        gateway.http.post(
            "/v1/messages", json={"model": model, "messages": HELLO, "max_tokens": 9}
        ).raise_for_status()
        asked[model] = [seen.path.removeprefix("/v1/") for seen in script.seen[-2:]]
    assert asked == {
        "chat-only": ["chat/completions", "chat/completions"],
        "no-messages": ["responses", "chat/completions"],
        "all": ["responses", "messages"],
        "replica": ["chat/completions", "chat/completions"],
    }


def test_a_translated_stream_survives_its_replica_and_is_counted_once(gateway, script):
    cut = [[chunk("one "), DROP], [chunk("two", finish="stop"), chunk(usage=counts(6, 1)), DONE]]
    gateway.serve(
        *(route(name, script.backend("llamacpp"), script.backend("llamacpp")) for name in ("r", "m"))
    )
    script.answers += cut
    with gateway.client.responses.stream(model="r", input="x") as stream:
        response = stream.get_final_response()
    assert (response.output_text, response.status, response.usage.output_tokens) == (
        "one two",
        "completed",
        2,
    )
    assert script.seen[-1].body["messages"][-1] == {"role": "assistant", "content": "one "}
    script.answers += cut
    with gateway.anthropic.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream:
        message = stream.get_final_message()
    assert ([block.text for block in message.content], message.stop_reason) == (["one two"], "end_turn")
    assert gateway.counted("r") == gateway.counted("m") == ({"ok": 1}, 5, 2)


def test_a_stream_that_cannot_be_continued_raises_in_each_client(gateway, script):
    gateway.serve(*(route(name, script.backend(), apis=["chat"]) for name in ("r2", "m2")))
    script.answers += [[chunk(delta={"reasoning_content": "hm"}), DROP]] * 2
    with pytest.raises(openai.APIError, match="cannot be continued"):
        list(gateway.client.responses.create(model="r2", input="x", stream=True))
    with pytest.raises(anthropic.APIError, match="cannot be continued"):
        list(gateway.anthropic.messages.create(model="m2", messages=HELLO, max_tokens=9, stream=True))


@pytest.mark.parametrize(
    ("headers", "stream", "status"),
    [(codex_replay.HEADERS, True, 200), (codex_replay.HEADERS, False, 400), ({}, True, 400)],
)
def test_only_codex_gets_an_overflow_as_a_stream_that_fails(gateway, script, headers, stream, status):
    name = f"full-{stream}-{status}"
    gateway.serve(route(name, script.backend("llamacpp")))
    script.answers.append([refusal("request (600 tokens) exceeds the available context size (512 tokens)")])
    answer = gateway.http.post(
        "/v1/responses", json={"model": name, "input": "x", "stream": stream}, headers=headers
    )
    failed = events_of(answer.text)[-1]["response"] if status == 200 else answer.json()
    assert (answer.status_code, failed["error"]["code"]) == (status, "context_length_exceeded")
    assert gateway.counted(name) == ({"rejected": 1}, 0, 0)


def test_vllm_is_told_a_thinking_budget_unless_its_model_does_not_reason(gateway, script):
    gateway.serve(route("chat", script.backend("vllm")))
    script.answers += [
        [refusal("thinking_token_budget is set but reasoning_config is not configured.")],
        [completion()],
    ]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    gateway.anthropic.messages.create(model="chat", messages=HELLO, max_tokens=2000, thinking=thinking)
    assert [seen.body.get("thinking_token_budget") for seen in script.seen] == [1024, None]


def test_an_answer_too_large_to_hold_is_translated_whole(gateway, script):
    gateway.serve(route("chat", script.backend(), apis=["chat"]))
    script.answers.append([completion("x" * 3 * 2**20)])
    assert gateway.client.responses.create(model="chat", input="x").output_text == "x" * 3 * 2**20


def test_an_answer_that_is_no_chat_is_a_502(gateway, script):
    gateway.serve(route("chat", script.backend(), apis=["chat"]))
    script.answers.append([Whole({"choices": [{"message": {"content": 5}}], "usage": counts(1, 1)})])
    assert gateway.http.post("/v1/responses", json={"model": "chat", "input": "x"}).status_code == 502


def test_an_endpoint_that_knows_no_stream_options_is_asked_without(gateway, script):
    gateway.serve(route("chat", script.backend(), apis=["chat"]))
    script.answers += [[refusal("unknown field stream_options")], [chunk("a", finish="stop"), DONE]]
    with gateway.client.responses.stream(model="chat", input="x") as stream:
        assert stream.get_final_response().output_text == "a"
    assert "stream_options" not in script.seen[-1].body


@pytest.mark.parametrize(("owner", "status"), [("vllm", 200), ("somebody", 400)])
def test_a_prefill_goes_only_to_an_engine_that_goes_on_from_it(gateway, script, owner, status):
    script.owner = owner
    gateway.serve(route("chat", script.backend(), apis=["chat"]))
    script.answers.append([completion()])
    body = {"model": "chat", "messages": [*HELLO, {"role": "assistant", "content": "{"}], "max_tokens": 9}
    assert gateway.http.post("/v1/messages", json=body).status_code == status
    assert [seen.body["continue_final_message"] for seen in script.seen] == ([True] if status == 200 else [])


@pytest.mark.parametrize(("engine", "written"), [("llamacpp", "[[1]]"), ("vllm", "[1]]")])
def test_only_a_prefill_that_the_engine_repeats_is_taken_off(gateway, script, engine, written):
    script.owner = engine
    gateway.serve(route("chat", script.backend(), apis=["chat"]))
    script.answers.append([completion(written)])
    messages = [*HELLO, {"role": "assistant", "content": "["}]
    assert (
        gateway.anthropic.messages.create(model="chat", messages=messages, max_tokens=9).content[0].text
        == "[1]]"
    )


def test_instructions_are_fitted_when_a_template_refuses_them_only_in_this_chat(gateway, script):
    script.template = lambda messages: Whole({"usage": counts(len(str(messages)), 1)})
    gateway.serve(route("chat", script.backend("llamacpp")))
    said = [("system", "a"), ("developer", "b"), ("user", "c"), ("system", "d"), ("user", "e")]
    script.answers += [[refusal("System message must be at the beginning.", 500)], [completion()]]
    gateway.client.chat.completions.create(
        model="chat", messages=[{"role": r, "content": c} for r, c in said]
    )
    first, second = ([tuple(each.values()) for each in seen.body["messages"]] for seen in script.seen)
    assert first == [("system", "a\n\nb"), ("user", "c"), ("system", "d"), ("user", "e")]
    assert second == [("system", "a\n\nb"), ("user", "c\n\nd\n\ne")]


def test_a_limit_above_the_room_is_lowered_and_a_backend_cannot_keep_that_going(gateway, script):
    def too_large(prompt):
        return refusal(
            f"Requested token count exceeds the model's maximum context length of 4096 tokens. You requested a total "
            f"of {prompt + 32000} tokens: {prompt} tokens from the input messages and 32000 tokens for the completion."
        )

    gateway.serve(route("chat", script.backend("sglang")))
    script.answers += [[too_large(96)], [completion()]]
    gateway.anthropic.messages.create(model="chat", messages=HELLO, max_tokens=32000, timeout=30)
    assert 3990 < script.seen[-1].body["max_tokens"] <= 4000
    script.answers += [[too_large(100 + number)] for number in range(9)]
    body = {"model": "chat", "messages": HELLO, "max_tokens": 32000}
    assert (gateway.http.post("/v1/chat/completions", json=body).status_code, len(script.seen)) == (400, 6)


@pytest.mark.parametrize(
    ("engine", "answers", "paths", "used"),
    [
        ("llamacpp", [{"prompt": "p"}, {"tokens": [1, 2, 3]}], ["/apply-template", "/tokenize"], 0),
        ("vllm", [{"tokens": [1, 2, 3]}], ["/tokenize"], 0),
        ("vllm", [404, {"usage": counts(3, 1)}], ["/tokenize", "/v1/chat/completions"], 3),
        (None, [{"usage": counts(3, 1)}], ["/v1/chat/completions"], 3),
    ],
)
def test_tokens_are_counted_in_the_cheapest_way_that_a_backend_has(
    gateway, script, engine, answers, paths, used
):
    name = f"count-{engine}-{used}"
    gateway.serve(route(name, script.backend(engine), apis=None if engine else ["chat"]))
    script.answers += [[refusal("no", each) if each == 404 else Whole(each)] for each in answers]
    assert gateway.anthropic.messages.count_tokens(model=name, messages=HELLO).input_tokens == 3
    assert [seen.path for seen in script.seen] == paths
    assert gateway.counted(name) == ({"ok": 1}, used, 0)


def test_tokenize_needs_a_key_and_one_of_a_prompt_and_messages(gateway, script):
    gateway.serve(route("chat", script.backend("llamacpp", context=512)))
    script.answers.append([Whole({"tokens": [7, 8]})])
    body = {"model": "chat", "prompt": "ab"}
    assert gateway.http.post("/tokenize", json=body).json() == {
        "count": 2,
        "max_model_len": 512,
        "tokens": [7, 8],
    }
    assert (
        gateway.http.post("/tokenize", json=body, headers={"authorization": "Bearer no"}).status_code == 401
    )
    assert gateway.http.post("/tokenize", json={"model": "chat"}).status_code == 400


def test_a_count_goes_to_another_replica_and_a_tool_named_like_media_costs_no_prefill(gateway, script):
    gateway.serve(route("chat", script.backend("vllm"), script.backend("vllm")))
    script.answers += [[DROP], [Whole({"tokens": [1, 2]})]]
    tools = [
        {"name": "copy", "input_schema": {"type": "object", "properties": {"source": {"type": "string"}}}}
    ]
    assert (
        gateway.anthropic.messages.count_tokens(model="chat", messages=HELLO, tools=tools).input_tokens == 2
    )
    assert [seen.path for seen in script.seen] == ["/tokenize"] * 2
    assert script.seen[0].backend != script.seen[1].backend


def test_a_client_that_leaves_pays_for_the_prompt_that_was_computed_to_count_it(gateway, script):
    gateway.serve(route("left", script.backend(), apis=["chat"]))
    script.answers.append([HANG])
    body = json.dumps({"model": "left", "messages": HELLO})
    head = (
        f"POST /v1/messages/count_tokens HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    with gateway.raw((head + body).encode()):
        until(lambda: script.seen, "the request")
    outcomes, prompt, _ = gateway.counted("left")
    assert (outcomes, prompt > 0) == ({"aborted": 1}, True)


@pytest.mark.parametrize(
    ("content", "status"),
    [([[[]]] * 100_001, 400), (["a"] * 400_001, 400), (",[{" * 300_000, 200)],
    ids=["lists", "texts", "one text"],
)
def test_only_values_count_towards_the_size_of_what_is_rewritten(gateway, script, content, status):
    gateway.serve(route("chat", script.backend("vllm")))
    body = {"model": "chat", "messages": [{"role": "developer", "content": content}]}
    assert gateway.http.post("/v1/chat/completions", json=body).status_code == status
