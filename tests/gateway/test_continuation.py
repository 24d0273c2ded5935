"""A stream outlives its backend, or says that it did not."""

import openai
import pytest

from tests.gateway.harness import HELLO, route, text_of
from tests.gateway.scripted import DONE, DROP, HANG, Whole, chunk, counts, event, piece
from tests.support.waiting import until

ROLE = {"role": "assistant", "content": ""}
CALL = {"tool_calls": [{"index": 0, "function": {"name": "f"}}]}
USAGE = {"stream_options": {"include_usage": True}}
REST = [chunk(delta=ROLE, of="second"), chunk("b", of="second", finish="stop"), DONE]


def ask(gateway, model="chat", messages=HELLO, **fields):
    return gateway.client.chat.completions.create(
        model=model, messages=messages, stream=True, extra_body=fields
    )


def serve(gateway, script, engine="llamacpp", count=2, model="chat"):
    gateway.serve(route(model, *(script.backend(engine) for _ in range(count))))


@pytest.mark.parametrize(
    ("engine", "flags", "given"),
    [
        ("llamacpp", {}, "Né two\n"),
        ("vllm", {"continue_final_message": True, "add_generation_prompt": False}, "Né two"),
        ("sglang", {"continue_final_message": True}, "Né two\n"),
    ],
)
def test_each_engine_is_asked_in_its_own_way_and_the_client_reads_one_answer(
    gateway, script, engine, flags, given
):
    def so_far(prompt, made):
        timings = {"cache_n": 1, "prompt_n": prompt - 1, "predicted_n": made}
        return {"timings": timings} if engine == "llamacpp" else {"usage": counts(prompt, made)}

    serve(gateway, script, engine, model=engine)
    # Its two chunks hold five tokens.
    first = [chunk(delta=ROLE), chunk("Né", **so_far(10, 3)), chunk(" two\n", **so_far(10, 5))]
    second = [
        chunk(delta=ROLE, of="second"),
        chunk("\nthree" if engine == "vllm" else "three", of="second", **so_far(16, 4)),
        chunk(finish="length", of="second"),
        chunk(usage=counts(16, 4), of="second"),
    ]
    script.answers += [[*first, chunk("lost")[:-9], DROP], [*second, DONE]]
    least = 0 if engine == "llamacpp" else 7  # It has no `min_tokens`.
    chunks = list(ask(gateway, engine, max_tokens=9, min_tokens=least, top_k=3, **USAGE))
    assert text_of(chunks) == "Né two\nthree"
    assert {(each.id, each.created) for each in chunks} == {("first", 5)}
    assert [each.choices[0].delta.role for each in chunks[:-1]] == ["assistant", None, None, None, None]
    assert [each.usage.to_dict() for each in chunks if each.usage] == [counts(10, 9)]
    assert not any(each.model_extra for each in chunks)
    one, two = script.seen
    assert one.backend != two.backend
    messages = [*HELLO, {"role": "assistant", "content": given}]
    assert two.body == one.body | {"messages": messages, "max_tokens": 4, "min_tokens": least and 2} | flags
    assert gateway.counted(engine) == ({"ok": 1}, 10, 9)


@pytest.mark.parametrize(
    "end",
    [[], [event({"error": {"message": "engine dead", "code": 500}}), DONE], [chunk(finish="abort"), DONE]],
)
def test_a_stream_that_ends_tidily_or_with_the_engines_error_is_continued_too(gateway, script, end):
    serve(gateway, script)
    script.answers += [[chunk("a"), *end], REST]
    assert text_of(ask(gateway)) == "ab"


def test_a_clients_own_prefill_is_extended(gateway, script):
    serve(gateway, script)
    script.answers += [[chunk("a"), DROP], REST]
    assert text_of(ask(gateway, messages=[*HELLO, {"role": "assistant", "content": "So "}])) == "ab"
    assert script.seen[1].body["messages"] == [*HELLO, {"role": "assistant", "content": "So a"}]


@pytest.mark.parametrize(("engine", "left"), [(None, [None, None]), ("vllm", [15, 14])])
def test_a_completion_survives_two_cuts_and_keeps_its_engines_default_length(gateway, script, engine, left):
    serve(gateway, script, engine, count=3)
    last = [piece("c", of="third", finish="stop"), event({"choices": [], "usage": counts(6, 1)}), DONE]
    script.answers += [[piece("a"), DROP], [piece("b", of="second"), DROP], last]
    chunks = list(gateway.client.completions.create(model="chat", prompt="x", stream=True, **USAGE))
    assert [(each.id, each.choices[0].text) for each in chunks[:-1]] == [("first", text) for text in "abc"]
    assert chunks[-1].usage.to_dict() == counts(4, 3)
    assert [seen.body["prompt"] for seen in script.seen] == ["x", "xa", "xab"]
    assert [seen.body.get("max_tokens") for seen in script.seen[1:]] == left


@pytest.mark.parametrize(("finish", "reason"), [(None, "length"), ("stop", "stop")])
def test_an_answer_that_lacks_no_token_is_ended_by_the_gateway(gateway, script, finish, reason):
    serve(gateway, script, "vllm")
    script.answers.append([chunk("a", finish=finish, usage=counts(4, 2)), DROP])
    *chunks, last = ask(gateway, max_completion_tokens=2, **USAGE)
    assert [each.choices[0].finish_reason for each in chunks if each.choices[0].finish_reason] == [reason]
    assert (last.id, last.usage.to_dict(), len(script.seen)) == ("first", counts(4, 2), 1)


@pytest.mark.parametrize(
    ("fields", "sent", "words"),
    [
        ({}, chunk(delta=CALL), "a tool call is under way"),
        ({}, chunk(delta={"reasoning_content": "hm"}), "reasoning"),
        (
            {"tool_choice": "required", "tools": [{"type": "function", "function": {"name": "f"}}]},
            chunk("a"),
            "must call a tool",
        ),
        ({"response_format": {"type": "json_object"}}, chunk("{"), "structured"),
        ({"grammar": 'root ::= "x"'}, chunk("a"), "structured"),
        ({"n": 2}, chunk("a", finish="stop"), "several choices"),
        ({"echo": True}, chunk("a"), "lead up to its text"),
    ],
)
def test_where_it_is_unsafe_the_client_gets_an_error_event(gateway, script, fields, sent, words):
    serve(gateway, script)
    script.answers.append([sent, DROP])
    stream = ask(gateway, **fields)
    next(stream)
    with pytest.raises(openai.APIError, match=f"cannot be continued: .*{words}"):
        next(stream)
    assert len(script.seen) == 1


def test_an_endpoint_continues_a_chat_only_if_it_names_a_known_engine(gateway, script):
    serve(gateway, script, None, count=3)
    script.answers += [[chunk("a"), DROP], [chunk("a"), DROP], REST]
    with pytest.raises(openai.APIError, match="failed before its answer was complete"):
        text_of(ask(gateway))
    script.owner = "sglang"
    assert text_of(ask(gateway)) == "ab"
    assert script.seen[2].body["continue_final_message"] is True


def test_a_stream_with_no_token_yet_starts_again_whatever_it_asks_for(gateway, script):
    serve(gateway, script, None)
    script.answers += [[chunk(delta=ROLE), DROP], REST]
    chunks = list(ask(gateway, response_format={"type": "json_object"}))
    assert (text_of(chunks), {each.id for each in chunks}) == ("b", {"first"})
    assert script.seen[0].body == script.seen[1].body


@pytest.mark.parametrize("answer", [Whole({"error": {"message": "too long"}}, 400), Whole({"a": 1})])
def test_a_continuation_that_is_refused_ends_in_an_error_event(gateway, script, answer):
    serve(gateway, script)
    script.answers += [[chunk("a"), DROP], [answer]]
    with pytest.raises(openai.APIError, match=r"too long|no stream"):
        text_of(ask(gateway))


def test_a_request_that_kills_every_replica_is_given_up(gateway, script):
    serve(gateway, script, count=5)
    script.answers += [[chunk("a"), DROP]] * 5
    with pytest.raises(openai.APIError, match="failed before its answer was complete"):
        text_of(ask(gateway))
    assert len(script.seen) == 4


def test_a_client_that_leaves_aborts_the_continuation(gateway, script):
    serve(gateway, script, model="left")
    script.answers += [[chunk("a"), DROP], [HANG]]
    with ask(gateway, "left"):
        until(lambda: len(script.seen) == 2)
    until(lambda: script.seen[1].left)
    assert gateway.counted("left")[::2] == ({"aborted": 1}, 1)
