"""A chat's answer becomes a response, and events, that the schema and the official client accept."""

import json
import random

import httpx2
import openai
import pydantic
import pytest
from openresponses_types import types as schema

from llmgw.gateway.translation.reader import Reader
from llmgw.gateway.translation.responses import ResponsesTranslation
from llmgw.gateway.translation.responses_custom import CustomInput
from llmgw.relay.errors import ApiError
from tests.gateway import codex_replay

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
USAGE = {
    "prompt_tokens": 10,
    "completion_tokens": 5,
    "prompt_tokens_details": {"cached_tokens": 8},
    "completion_tokens_details": {"reasoning_tokens": 2},
}
EVENT_MODELS = {
    next(iter(model.model_fields["type"].annotation)).value: model
    for name, model in vars(schema).items()
    if name.endswith("StreamingEvent")
}
OFFICIAL_EVENT = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)


def reader(**fields) -> Reader:
    return Reader(ResponsesTranslation(json.dumps({"model": "m", "input": "hi", **fields}).encode()))


def call(name: str, arguments: str, index: int = 0) -> dict:
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": f"call_{index}", "function": function}]}


def more(arguments: str) -> dict:
    return {"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]}


def stream(deltas: list[dict], end: str | ApiError = "stop", **fields) -> bytes:
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    if isinstance(end, str):
        chunks.append({"choices": [{"delta": {}, "finish_reason": end}], "usage": USAGE})
    reading = reader(**{**fields, "stream": True})
    events = b"".join(reading.events(b"data: %b\n\n" % json.dumps(chunk).encode(), 0, 0) for chunk in chunks)
    if isinstance(end, ApiError):
        return events + reading.error_event(end)
    return events + reading.events(b"data: [DONE]\n\n", 0, 0)


def whole(message: dict, end: str = "stop", **fields) -> dict:
    answer = {"choices": [{"message": message, "finish_reason": end}], "usage": USAGE}
    return json.loads(reader(**fields).whole(json.dumps(answer).encode(), 0))


def parsed(data: bytes, *, open_schema: bool = True) -> list[dict]:
    """The Open Responses schema has no custom tools or searches, so OpenAI's own types check those."""
    events = []
    for block in data.decode().removesuffix("\n\n").split("\n\n"):
        name, payload = block.split("\n")
        event = json.loads(payload.removeprefix("data: "))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", len(events))
        if open_schema:
            EVENT_MODELS[event["type"]].model_validate(event)
        else:
            OFFICIAL_EVENT.validate_python(event)
        events.append(event)
    return events


def client(body: bytes, content_type: str = "text/event-stream") -> openai.OpenAI:
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=body, headers={"content-type": content_type})
    )
    return openai.OpenAI(
        base_url="http://127.0.0.1/v1", api_key="k", http_client=httpx2.Client(transport=transport)
    )


def final(data: bytes, **options):
    with client(data).responses.stream(model="m", input="hi", **options) as events:
        return events.get_final_response()


def without_ids(items: list[dict]) -> list[dict]:
    return [{**item, "id": None} for item in items]


def test_a_stream_has_every_event_in_order():
    deltas = [
        {"reasoning": "Hm"},
        {"content": "I "},
        {"content": "look."},
        call("weather", '{"a"'),
        more(":1}"),
    ]
    data = stream(deltas, "tool_calls", tools=[WEATHER])
    events = parsed(data)
    assert [(event["type"].removeprefix("response."), event.get("output_index")) for event in events] == [
        ("created", None),
        ("in_progress", None),
        ("output_item.added", 0),
        ("reasoning_summary_part.added", 0),
        ("reasoning_summary_text.delta", 0),
        ("reasoning_summary_text.done", 0),
        ("reasoning_summary_part.done", 0),
        ("output_item.done", 0),
        ("output_item.added", 1),
        ("content_part.added", 1),
        ("output_text.delta", 1),
        ("output_text.delta", 1),
        ("output_text.done", 1),
        ("content_part.done", 1),
        ("output_item.done", 1),
        ("output_item.added", 2),
        ("function_call_arguments.delta", 2),
        ("function_call_arguments.delta", 2),
        ("function_call_arguments.done", 2),
        ("output_item.done", 2),
        ("completed", None),
    ]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert all(
        event["item_id"] == output[event["output_index"]]["id"] for event in events if "item_id" in event
    )
    assert parsed(data, open_schema=False) == events

    response = final(data)
    assert (response.output[0].summary[0].text, response.output_text) == ("Hm", "I look.")
    assert (response.output[2].call_id, response.output[2].arguments) == ("call_0", '{"a":1}')


def test_a_whole_answer_is_the_one_that_a_stream_ends_with():
    message = {"reasoning_content": "Hm", "content": "I look.", **call("weather", "{}")}
    response = whole(message, tools=[WEATHER])
    schema.ResponseResource.model_validate(response)
    openai.types.responses.Response.model_validate(response)
    assert without_ids(response["output"]) == without_ids(parsed(stream([message]))[-1]["response"]["output"])
    assert (response["status"], response["store"]) == ("completed", False)
    assert response["usage"] == {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 8, "cache_write_tokens": 0},
        "output_tokens": 5,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 15,
    }


@pytest.mark.parametrize(
    "fields",
    [
        codex_replay.requests("m")[-1],
        codex_replay.subagent_request("m"),
        {
            "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
            "reasoning": {"effort": "max"},
        },
        {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}},
        {"tools": [WEATHER], "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [WEATHER]}},
    ],
)
def test_the_settings_that_a_response_repeats_are_valid(fields):
    assert parsed(stream([call("weather", "{}")], **fields))[-1]["type"] == "response.completed"


@pytest.mark.filterwarnings("error")
def test_the_official_client_parses_structured_output():
    class City(pydantic.BaseModel):
        name: str

    text = {"format": {"type": "json_schema", "name": "City", "schema": City.model_json_schema()}}
    message = {"content": '{"name": "Oslo"}'}
    assert final(stream([message], text=text), text_format=City).output_parsed == City(name="Oslo")
    responses = client(json.dumps(whole(message, text=text)).encode(), "application/json").responses
    assert responses.parse(model="m", input="hi", text_format=City).output_parsed == City(name="Oslo")
    assert responses.create(model="m", input="hi").model_dump()["text"]["format"]["name"] == "City"


@pytest.mark.parametrize(
    ("end", "reason"), [("length", "max_output_tokens"), ("content_filter", "content_filter")]
)
@pytest.mark.parametrize("delta", [{"content": "Once"}, call("weather", '{"ci')])
def test_a_cut_answer_is_incomplete(delta, end, reason):
    last = parsed(stream([delta], end))[-1]
    response = last["response"]
    assert (last["type"], response["incomplete_details"]) == ("response.incomplete", {"reason": reason})
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert (response["completed_at"], response["usage"]["output_tokens"]) == (None, 5)


def test_a_refusal_has_its_own_events():
    data = stream([{"refusal": "I will "}, {"refusal": "not."}])
    assert [event["refusal"] for event in parsed(data) if event["type"] == "response.refusal.done"] == [
        "I will not."
    ]
    assert final(data).output[0].content[0].refusal == "I will not."


@pytest.mark.parametrize("deltas", [[], [call("weather", '{"ci')]])
def test_a_failure_raises_in_the_official_client_and_finishes_no_call(deltas):
    data = stream(deltas, ApiError(502, "backend_failed", "the replica went away"))
    events = parsed(data)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-1]["response"]["error"] == {"code": "backend_failed", "message": "the replica went away"}
    assert not [event for event in events if event["type"].endswith(".done")]
    with pytest.raises(openai.APIError, match="the replica went away"):
        final(data)


@pytest.mark.parametrize(
    ("end", "fields"), [("abort", {}), ("stop", {"tools": [WEATHER], "tool_choice": "required"})]
)
def test_an_answer_that_is_not_what_was_asked_for_is_an_error(end, fields):
    with pytest.raises(ApiError) as caught:
        whole({"content": "Hello"}, end, **fields)
    assert caught.value.status == 502


def test_white_space_is_kept_in_text_but_is_no_message_beside_a_call():
    assert final(stream([{"content": "\n"}, {"content": "a"}, {"content": " "}])).output_text == "\na "
    assert [item.type for item in final(stream([{"content": "\n\n"}, call("weather", "{}")])).output] == [
        "function_call"
    ]


def test_an_empty_answer_is_still_a_message():
    [message] = parsed(stream([]))[-1]["response"]["output"]
    assert message["content"][0]["text"] == ""


def test_a_call_without_arguments_has_an_empty_object():
    assert whole(call("weather", ""))["output"][0]["arguments"] == "{}"


@pytest.mark.parametrize(("parallel", "expected"), [(True, ['{"a":1}', '{"a":2}']), (False, ['{"a":1}'])])
def test_parallel_calls_are_obeyed_whatever_the_engine_does(parallel, expected):
    deltas = [call("weather", '{"a":1}'), call("weather", '{"a":2}', 1)]
    output = final(stream(deltas, tools=[WEATHER], parallel_tool_calls=parallel)).output
    assert [item.arguments for item in output] == expected


def test_a_custom_tools_input_streams_as_plain_text():
    arguments = json.dumps({"input": codex_replay.PATCH})
    data = stream([call("apply_patch", ""), *map(more, arguments)], tools=codex_replay.TOOLS)
    events = parsed(data, open_schema=False)
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert deltas == list(codex_replay.PATCH)
    [item] = final(data).output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "apply_patch", codex_replay.PATCH)


def test_a_search_for_tools_goes_to_the_client():
    data = stream([call("tool_search", '{"query":'), more('"goal"}')], tools=codex_replay.TOOLS)
    [item] = parsed(data, open_schema=False)[-1]["response"]["output"]
    assert (item["type"], item["execution"], item["arguments"]) == (
        "tool_search_call",
        "client",
        {"query": "goal"},
    )


def test_a_custom_input_is_the_same_wherever_its_arguments_are_split():
    chance = random.Random(1)
    for _ in range(500):
        text = "".join(chance.choices('au"\\\n\x01é😀/}', k=chance.randrange(12)))
        arguments = json.dumps(
            {"input": text}, ensure_ascii=chance.random() < 0.5, indent=chance.choice([None, 1])
        )
        decoder, decoded = CustomInput(), ""
        while arguments:
            size = chance.randint(1, 8)
            decoded += decoder.feed(arguments[:size])
            arguments = arguments[size:]
        assert decoded + decoder.rest() == text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('"a"', "a"),
        ("not JSON", "not JSON"),
        ('{"input": 1}', '{"input": 1}'),
        ('{"input": "\\d \\ud83d!"}', "\\d \ufffd!"),
        ('{"input": "C:\\users"}', "C:\\users"),
        ('{"input": "a\\u"}', "a\\u"),
    ],
)
def test_a_custom_tool_gets_what_a_careless_model_meant(arguments, expected):
    assert whole(call("apply_patch", arguments), tools=codex_replay.TOOLS)["output"][0]["input"] == expected
