"""A Responses request becomes the chat that means the same, or a 400 that names the field."""

import base64
import copy
import json
import random

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from llmgw.gateway.translation.base import Ending
from llmgw.gateway.translation.responses import ResponsesTranslation
from llmgw.gateway.translation.responses_fields import Request
from llmgw.relay.errors import ApiError
from tests.gateway import codex_replay
from tests.gateway.codex_replay import IMAGE

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}
CLOCK = {"type": "function", "name": "clock"}
PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "web_search"}
HI = {"role": "user", "content": "hi"}
CALL = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "rain"}


def translation(**fields) -> ResponsesTranslation:
    return ResponsesTranslation(json.dumps({"model": "m", "input": "hi", **fields}).encode())


def chat(**fields) -> dict:
    return translation(**fields).chat


def messages(*items) -> list[dict]:
    return chat(input=items)["messages"]


def names(request: dict) -> list[str]:
    return [tool["function"]["name"] for tool in request["tools"]]


def namespace(name: str, *tools: str) -> dict:
    return {
        "type": "namespace",
        "name": name,
        "tools": [{"type": "function", "name": each} for each in tools],
    }


def saying(*parts) -> list[dict]:
    return [{"role": "user", "content": parts}]


def thought(text: str) -> dict:
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def test_a_string_and_instructions_are_two_messages_and_nothing_is_added():
    assert chat(instructions="Be brief.") == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, HI],
    }


def test_settings_get_a_chats_names():
    same = {"stream": True, "temperature": 0, "top_p": 0.5, "seed": 0, "top_k": 3, "prompt_cache_key": "k"}
    asked = chat(**same, max_output_tokens=7, reasoning={"effort": "low"}, text={"verbosity": "medium"})
    assert asked == {
        "model": "m",
        "messages": [HI],
        **same,
        "max_tokens": 7,
        "reasoning_effort": "low",
    }


def test_verbosity_is_asked_for_in_words():
    asked = chat(instructions="Help.", text={"verbosity": "low"})
    assert asked["messages"][0]["content"].startswith("Help.\n\nKeep your answers short")
    assert "verbosity" not in asked


@pytest.mark.parametrize(
    ("effort", "switches"),
    [
        ("none", {"enable_thinking": False, "thinking": False}),
        ("high", {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}),
    ],
)
def test_an_effort_reaches_the_template_of_an_engine(effort, switches):
    asked = translation(reasoning={"effort": effort}, chat_template_kwargs={"own": 1})
    assert asked.engine_fields == {"chat_template_kwargs": {**switches, "own": 1}}
    assert translation(reasoning={"summary": "auto"}).engine_fields == {}


def test_what_cannot_change_the_answer_is_dropped():
    asked = chat(
        store=True,
        metadata={"a": "b"},
        truncation="auto",
        background=False,
        top_logprobs=0,
        previous_response_id=None,
        include=["reasoning.encrypted_content"],
        stream_options={"include_obfuscation": False},
        text={"format": {"type": "text"}},
    )
    assert asked == chat()


def test_every_parameter_of_the_official_client_is_known():
    assert set(ResponseCreateParamsStreaming.__annotations__) <= set(Request.__struct_fields__)


def test_a_format_becomes_a_response_format():
    described = {"name": "city", "schema": {"type": "object"}, "strict": True}
    asked = chat(text={"format": {"type": "json_schema", **described}})
    assert asked["response_format"] == {"type": "json_schema", "json_schema": described}
    assert chat(text={"format": {"type": "json_object"}})["response_format"] == {"type": "json_object"}


@pytest.mark.parametrize(
    "content", ["No.", [{"type": "output_text", "text": "No."}], [{"type": "refusal", "refusal": "No."}]]
)
def test_an_earlier_answer_needs_no_type_or_id(content):
    assert messages(HI, {"role": "assistant", "content": content}, HI)[1] == {
        "role": "assistant",
        "content": "No.",
    }


def test_the_assistants_items_that_follow_each_other_are_one_message():
    said = {"role": "assistant", "content": "Wait."}
    _, turn, *outputs = messages(
        HI, thought("Hm."), said, CALL, {**CALL, "call_id": "b"}, OUTPUT, {**OUTPUT, "call_id": "b"}
    )
    function = {"name": "weather", "arguments": "{}"}
    assert turn == {
        **said,
        "reasoning_content": "Hm.",
        "reasoning": "Hm.",
        "tool_calls": [{"id": id, "type": "function", "function": function} for id in "ab"],
    }
    assert outputs == [{"role": "tool", "tool_call_id": id, "content": "rain"} for id in "ab"]


def test_whole_reasoning_is_preferred_to_its_summary():
    item = {**thought("Short."), "content": [{"type": "reasoning_text", "text": "Long."}]}
    assert messages(HI, item, CALL, OUTPUT)[1]["reasoning_content"] == "Long."


def test_reasoning_can_be_kept_to_the_current_turn():
    items = [
        HI,
        thought("Old."),
        {"role": "assistant", "content": "Hello."},
        HI,
        thought("New."),
        CALL,
        OUTPUT,
    ]
    asked = chat(input=items, reasoning={"context": "current_turn"})
    assert [each["reasoning"] for each in asked["messages"] if "reasoning" in each] == ["New."]


@pytest.mark.parametrize(
    ("sent", "passed"),
    [("", {}), ('{"a": ', {"invalid_arguments": '{"a": '}), ("[1]", {"invalid_arguments": "[1]"})],
)
def test_a_broken_call_in_the_history_does_not_end_the_session(sent, passed):
    [call] = messages(HI, {**CALL, "arguments": sent}, OUTPUT)[1]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == passed


def test_images_of_tools_follow_the_last_of_their_outputs():
    shown = {**OUTPUT, "output": [{"type": "input_image", "image_url": IMAGE}]}
    asked = messages(HI, CALL, {**CALL, "call_id": "b"}, shown, {**OUTPUT, "call_id": "b"}, CALL, OUTPUT)
    assert [each["role"] for each in asked] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "user",
        "assistant",
        "tool",
    ]
    assert asked[4]["content"][1] == {"type": "image_url", "image_url": {"url": IMAGE}}


def test_an_output_that_no_call_asked_for_comes_from_the_user():
    [message] = messages({"type": "function_call_output", "name": "alarm", "output": "Wake up."})
    assert message == {"role": "user", "content": "From the tool alarm:\nWake up."}


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (
            {"type": "input_image", "image_url": IMAGE, "detail": "low"},
            {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}},
        ),
        ({"type": "input_file", "file_data": IMAGE}, {"type": "image_url", "image_url": {"url": IMAGE}}),
        (
            {"type": "input_file", "filename": "a.pdf", "file_data": "JVBE"},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBE"}},
        ),
        (
            {"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AAAA"},
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}},
        ),
        (
            {"type": "input_video", "video_url": "data:,"},
            {"type": "video_url", "video_url": {"url": "data:,"}},
        ),
    ],
)
def test_media_become_a_chats_parts(part, expected):
    assert messages(*saying(part))[0]["content"] == [expected]


def test_a_text_file_becomes_text():
    data = "data:text/csv;base64," + base64.b64encode("é,1".encode()).decode()
    assert (
        messages(*saying({"type": "input_file", "filename": "a.csv", "file_data": data}))[0]["content"]
        == "a.csv:\né,1"
    )


def test_the_vercel_sdks_default_tool_round_trip_needs_no_store():
    references = [{"type": "item_reference", "id": "rs_1"}, {"type": "item_reference", "id": "msg_1"}]
    assert messages(HI, *references, CALL, OUTPUT) == messages(HI, CALL, OUTPUT)


@pytest.mark.parametrize("reference", [{"type": "item_reference", "id": "msg_1"}, {"id": "fc_1"}])
def test_a_reference_to_an_answer_is_refused_with_the_clients_setting(reference):
    with pytest.raises(ApiError, match="store: false") as caught:
        messages(HI, reference, HI)
    assert caught.value.param == "input[1]"


def test_a_function_is_passed_on_and_a_hosted_tool_is_left_out():
    asked = chat(tools=[SEARCH, WEATHER], parallel_tool_calls=False)
    function = {"name": "weather", "description": "", "parameters": {"type": "object"}, "strict": True}
    assert asked["tools"] == [{"type": "function", "function": function}]
    assert (asked["tool_choice"], asked["parallel_tool_calls"]) == ("auto", False)
    assert chat(tools=[SEARCH], tool_choice="auto", parallel_tool_calls=True) == chat()


def test_a_custom_tool_takes_one_string_and_shows_its_grammar():
    [tool] = chat(tools=[{**PATCH, "format": {"type": "grammar", "syntax": "regex", "definition": "a+b"}}])[
        "tools"
    ]
    assert tool["function"]["parameters"]["properties"] == {"input": {"type": "string"}}
    assert tool["function"]["description"].endswith("regex grammar:\na+b")


def test_a_namespace_is_described_once():
    asked = chat(tools=[{**namespace("crm", "add", "find"), "description": "Customers."}])
    assert [tool["function"]["description"] for tool in asked["tools"]] == ["Customers.", ""]


def test_names_cannot_collide_and_each_comes_back_as_it_went():
    long = "x" * 70
    tools = [
        namespace("a", "b__c", long + "1", long + "2"),
        namespace("a__b", "c"),
        namespace("a.b", "c"),
        namespace("a_b", "c"),
    ]
    declared = [(group["name"], tool["name"]) for group in tools for tool in group["tools"]]
    asked = translation(tools=[*tools, {"type": "function", "name": "a__b__c"}])
    offered = names(asked.chat)
    assert len(set(offered)) == 7 and max(map(len, offered)) == 64 and offered[-1] == "a__b__c"

    for name in offered:
        asked.call(name, name)
    asked.end(Ending("tool_calls"))
    calls = json.loads(asked.whole())["output"]
    assert [(call.get("namespace"), call["name"]) for call in calls] == [*declared, (None, "a__b__c")]
    again = chat(tools=[*tools, {"type": "function", "name": "a__b__c"}], input=[HI, *calls])
    assert [call["function"]["name"] for call in again["messages"][1]["tool_calls"]] == offered


@pytest.mark.parametrize(
    ("choice", "mode", "offered"),
    [
        ("none", "none", ["weather", "patch", "crm__add", "crm__find"]),
        ("required", "required", ["weather", "patch", "crm__add", "crm__find"]),
        ({"type": "function", "name": "weather"}, "required", ["weather"]),
        ({"type": "custom", "name": "patch"}, "required", ["patch"]),
        ({"type": "function", "name": "add"}, "required", ["crm__add"]),
        ({"type": "function", "name": "crm.add"}, "required", ["crm__add"]),
        ({"type": "function", "name": "add", "namespace": "crm"}, "required", ["crm__add"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [PATCH, SEARCH]}, "auto", ["patch"]),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "crm"}]},
            "required",
            ["crm__add", "crm__find"],
        ),
    ],
)
def test_every_choice_is_a_string_and_the_tools_that_it_leaves(choice, mode, offered):
    asked = chat(tools=[WEATHER, PATCH, SEARCH, namespace("crm", "add", "find")], tool_choice=choice)
    assert (asked["tool_choice"], names(asked)) == (mode, offered)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"background": True}, "background"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"input": []}, "input"),
        ({"input": [HI, 3]}, "input[1]"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type"),
        ({"input": [HI, OUTPUT]}, "input[1].call_id"),
        ({"input": saying({"type": "input_text", "text": 1})}, "input[0].content[0].text"),
        ({"input": saying({"type": "input_image", "file_id": "f"})}, "input[0].content[0].image_url"),
        ({"input": saying({"type": "input_file", "file_id": "f"})}, "input[0].content[0].file_data"),
        ({"input": saying({"type": "input_file", "file_data": "/w=="})}, "input[0].content[0].file_data"),
        (
            {"input": saying({"type": "encrypted_content", "encrypted_content": "gAAAAABx"})},
            "input[0].content[0]",
        ),
        (
            {"input": [{"role": "system", "content": [{"type": "input_image", "image_url": IMAGE}]}]},
            "input[0].content",
        ),
        ({"tools": [{"type": "function", "function": CLOCK}]}, "tools[0].name"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1].name"),
        ({"tools": [{"type": "shell"}]}, "tools[0].type"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [SEARCH, CLOCK], "tool_choice": SEARCH}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": CLOCK}, "tool_choice.name"),
        (
            {"tools": [namespace("a", "clock"), namespace("b", "clock")], "tool_choice": CLOCK},
            "tool_choice.name",
        ),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(fields, param):
    with pytest.raises(ApiError) as caught:
        chat(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert f"`{param}`" in str(caught.value)


@pytest.mark.parametrize("value", [b'"\\ud800"', b'"\xff"', b"[" * 100_000, b'[{"a":1e999}]'], ids=range(4))
def test_json_that_cannot_be_read_is_a_400(value):
    with pytest.raises(ApiError) as caught:
        ResponsesTranslation(b'{"model":"m","input":%b}' % value)
    assert caught.value.status == 400


def test_each_chat_of_a_codex_session_begins_with_the_one_before():
    before = []
    for request in codex_replay.requests("m", images=True):
        asked = chat(**request)
        assert asked["messages"][: len(before)] == before
        before = asked["messages"]
    assert " ".join(each["role"] for each in before) == (
        "system system user user assistant tool tool assistant tool assistant system user "
        "assistant tool assistant tool user"
    )
    assert names(asked) == [
        "exec_command",
        "apply_patch",
        "view_image",
        "mcp__notes__find",
        "tool_search",
        "goals__get_goal",
    ]
    assert json.loads(before[7]["tool_calls"][0]["function"]["arguments"]) == {"input": codex_replay.PATCH}
    assert before[13]["content"].endswith("goals__get_goal")


def test_a_codex_subagent_gets_its_tools_and_its_task():
    asked = chat(**codex_replay.subagent_request("m"))
    assert names(asked) == ["functions__exec_command", "functions__apply_patch"]
    assert asked["messages"][-1] == {"role": "user", "content": "A new task:\nCount the files."}


def places(value):
    """Each container in a document, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_any_value_anywhere_gives_an_answer_or_a_400_that_names_a_field():
    everything = {
        **dict.fromkeys(Request.__struct_fields__),
        "model": "m",
        "input": [
            *saying(
                {"type": "input_file", "filename": "a.txt", "file_data": "aGk="},
                {"type": "input_audio", "audio_url": "data:audio/wav;base64,AA"},
            ),
            {"id": "rs_1"},
        ],
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {}, "strict": True}},
        "tools": [CLOCK, namespace("crm", "add")],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [CLOCK]},
    }
    named = {"model": "m", "input": "hi", "tools": [CLOCK], "tool_choice": CLOCK}
    sources = [
        everything,
        named,
        codex_replay.requests("m", images=True)[-1],
        codex_replay.subagent_request("m"),
    ]
    values = [
        None,
        True,
        -1,
        2**70,
        0.5,
        "",
        "é\n`",
        "function",
        "reasoning",
        "namespace",
        [],
        [None],
        [[]],
        [{}],
        {},
        {"type": []},
    ]
    chance = random.Random(1)
    accepted = refused = 0
    for _ in range(3000):
        request = json.loads(json.dumps(chance.choice(sources)))
        container, key = chance.choice(list(places(request)))
        if chance.random() < 0.15:
            del container[key]
        else:
            container[key] = copy.deepcopy(chance.choice(values))
        try:
            asked = ResponsesTranslation(json.dumps(request).encode())
        except ApiError as error:
            assert (
                error.status == 400 and error.param.split(".")[0].split("[")[0] in Request.__struct_fields__
            )
            refused += 1
        else:
            asked.begin(0)
            asked.end(Ending("length"))
            assert json.loads(json.dumps(asked.chat))["messages"] and json.loads(asked.whole())["id"]
            accepted += 1
    assert min(accepted, refused) > 500
