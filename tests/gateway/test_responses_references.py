"""A client that sends back only the ids of an answer gets ids that carry it. tests/clients runs the real one."""

import base64
import json

import pytest

from llmgw.gateway.translation.reader import Reader
from llmgw.gateway.translation.responses import ResponsesTranslation
from llmgw.relay.errors import ApiError
from tests.clients.schema import validate
from tests.gateway.test_responses_answer import call, parsed
from tests.gateway.test_responses_request import HI, PATCH, WEATHER, chat, messages

AI_SDK = {b"user-agent": b"ai/7.1.5 ai-sdk/provider-utils/5.0.1 runtime/node.js/24"}
SAID = {"reasoning": "Hm.", "content": 'Ça va. "Yes"\n'}

whole_and_streamed = pytest.mark.parametrize("streamed", [False, True])


def output(message, streamed, headers=AI_SDK, open_schema=True, **fields):
    request = json.dumps({"model": "m", "input": "hi", "stream": streamed, **fields}).encode()
    reader = Reader(ResponsesTranslation(request, headers))
    answer = json.dumps({"choices": [{"delta" if streamed else "message": message}]}).encode()
    if streamed:
        events = parsed(
            reader.events(b"data: %b\n\ndata: [DONE]\n\n" % answer, 1, 1), open_schema=open_schema
        )
        response = events[-1]["response"]
    else:
        response = json.loads(reader.whole(answer, 1))
    if open_schema:
        validate(response)
    return response["output"]


def references(items):
    return [{"type": "item_reference", "id": item["id"]} for item in items]


@whole_and_streamed
def test_the_ids_of_an_answer_make_the_same_prompt_as_the_answer(streamed):
    _, answer, _ = messages(HI, *references(output(SAID, streamed)), HI)
    assert (answer["role"], answer["content"], answer["reasoning"]) == ("assistant", SAID["content"], "Hm.")


@whole_and_streamed
def test_the_id_of_a_custom_call_stands_for_it(streamed):
    items = output(call("patch", '{"input": "+a"}'), streamed, open_schema=False, tools=[PATCH])
    result = {"type": "custom_tool_call_output", "call_id": "call_0", "output": "done"}
    asked = chat(input=[HI, *references(items), result], tools=[PATCH])
    assert asked["messages"][1]["tool_calls"][0]["function"] == {
        "name": "patch",
        "arguments": '{"input":"+a"}',
    }


@whole_and_streamed
@pytest.mark.parametrize("asked", [{"headers": {b"user-agent": b"OpenAI/Python"}}, {"store": False}])
def test_other_clients_get_plain_ids_and_no_more_items(streamed, asked):
    items = output(SAID, streamed, **asked)
    assert [item["type"] for item in items] == ["reasoning", "message"]
    assert all(len(item["id"]) <= 64 for item in items)


def test_a_functions_call_needs_no_carrier():
    assert [item["type"] for item in output(call("weather", "{}"), True, tools=[WEATHER])] == [
        "function_call"
    ]


def test_a_stream_that_was_left_before_its_end_is_refused_with_the_clients_setting():
    *said, _ = output(SAID, streamed=True)
    with pytest.raises(ApiError, match="store: false"):
        messages(HI, *references(said), HI)


def test_an_item_is_put_in_only_once():
    _, message = references(output(SAID, streamed=False))
    with pytest.raises(ApiError, match="store: false"):
        messages(HI, message, HI, message, HI)


@pytest.mark.parametrize(
    "payload",
    [
        b"{",
        b"[5]",
        b"[{}]",
        b'[{"id": []}]',
        b"\xff",
        b"[" * 999 + b"]" * 999,
        b"[%b{}]" % (b"{}," * 200_000),
    ],
    ids=lambda payload: repr(payload[:12]),
)
def test_a_changed_id_is_a_400(payload):
    for text in (base64.urlsafe_b64encode(payload).decode(), "abcde", "é"):
        with pytest.raises(ApiError, match="`input`") as refused:
            messages(HI, {"type": "item_reference", "id": f"rs_1.llmgw.{text}"})
        assert refused.value.status == 400
