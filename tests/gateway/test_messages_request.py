"""What a request to the Messages API becomes as a chat, and what is refused."""

import base64
import copy
import json
import random
from itertools import pairwise

import msgspec
import pytest

from llmgw.gateway.translation.messages import MessagesTranslation
from llmgw.gateway.translation.messages_edits import CLEARED
from llmgw.relay.errors import ApiError
from tests.gateway import claude_code_replay as claude_code
from tests.gateway.claude_code_replay import IMAGE, PIXEL, TOOLS, result, text, use

SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}


def user(*blocks):
    return {"role": "user", "content": list(blocks) or "Hi"}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(*blocks, **more):
    return {"role": "system", "content": list(blocks), **more}


def thinking(words):
    return {"type": "thinking", "thinking": words, "signature": "s"}


def document(source, **more):
    return {"type": "document", "source": source, **more}


def translate(**fields):
    return MessagesTranslation(
        json.dumps({"model": "m", "max_tokens": 9, "messages": [user()]} | fields).encode()
    )


def history(*messages, **fields):
    return translate(messages=messages, **fields).chat["messages"]


def offered(**fields):
    return [tool["function"]["name"] for tool in translate(**fields).chat.get("tools", ())]


def test_a_plain_request_gains_no_field():
    assert translate(metadata={"user_id": "u"}, service_tier="auto", mcp_servers=[], container=None).chat == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
    }


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"temperature": 0}, "temperature", 0),
        ({"top_p": 0.5}, "top_p", 0.5),
        ({"top_p": 0}, "top_p", 1e-6),
        ({"top_k": 5}, "top_k", 5),
        ({"top_k": 0}, "top_k", None),
        ({"seed": 7}, "seed", 7),
        ({"stream": True}, "stream", True),
        ({"stop_sequences": ["END"]}, "stop", ["END"]),
        ({"max_tokens": 0}, "max_tokens", 1),
        ({"max_tokens": None}, "max_tokens", None),
        ({"output_config": {"effort": "low"}}, "reasoning_effort", "low"),
        ({"output_config": {"effort": "max"}}, "reasoning_effort", "high"),
        ({"messages": [user(), system(output_config={"effort": "low"})]}, "reasoning_effort", "low"),
    ],
)
def test_a_setting_reaches_the_chat(fields, name, value):
    assert translate(**fields).chat.get(name) == value


@pytest.mark.parametrize("fields", [{"output_format": FORMAT}, {"output_config": {"format": FORMAT}}])
def test_a_format_becomes_a_strict_schema(fields):
    described = {"name": "output", "schema": {"type": "object"}, "strict": True}
    assert translate(**fields).chat["response_format"] == {"type": "json_schema", "json_schema": described}


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"messages": [user(), assistant(text("A"))]}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"thinking": {"type": "adaptive"}, "messages": [user(), assistant(text("A"))]}, False),
    ],
)
def test_thinking_sets_the_templates_switch(fields, thinks):
    switches = translate(**fields).engine_fields["chat_template_kwargs"]
    assert switches == {"enable_thinking": thinks, "thinking": thinks}


def test_a_model_keeps_its_default_when_thinking_is_not_mentioned():
    assert translate().engine_fields == {}


def test_each_turn_of_claude_code_begins_with_the_bytes_of_the_last():
    chats = [translate(**request).chat for request in claude_code.replay("m", images=True)]
    for earlier, later in pairwise(chats):
        before, after = (msgspec.json.encode([chat["tools"], chat["messages"]]) for chat in (earlier, later))
        assert after.startswith(before.removesuffix(b"]]") + b",")
    assert chats[0]["messages"][0] == {"role": "system", "content": "You are a coding agent.\n\n\nUse tools."}
    assert "cache_control" not in json.dumps(chats)


def test_claude_codes_other_requests_are_taken():
    for request in claude_code.counts("m") + claude_code.side_requests("m"):
        chat = MessagesTranslation(json.dumps(request).encode()).chat
        assert chat.get("max_tokens") == request.get("max_tokens")
        assert ("tools" in chat) == bool(request.get("tools"))


def test_instructions_that_a_proxy_joined_to_the_billing_line_stay():
    assert (
        history(user(), system="x-anthropic-billing-header: cch=1;\nBe brief.")[0]["content"] == "Be brief."
    )


def test_a_system_message_stands_where_it_was_until_it_expires():
    note = system(text("Note"), clear_at="next_user_message")
    assert history(user(), note)[1] == {"role": "system", "content": "Note"}
    later = history(user(), note, assistant(text("A")), user())
    assert [message["role"] for message in later] == ["user", "assistant", "user"]


def test_neighbours_of_one_role_are_one_turn():
    assert history(user(), user(text("there"))) == [{"role": "user", "content": "Hi\n\nthere"}]


def test_images_keep_their_place():
    linked = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}
    link = {"type": "image_url", "image_url": {"url": "http://localhost/a.png"}}
    assert history(user(IMAGE, text("or"), linked))[0]["content"] == [IMAGE_PART, text("or"), link]


@pytest.mark.parametrize(
    "source",
    [
        {"type": "text", "media_type": "text/plain", "data": "Milk"},
        {"type": "content", "content": [text("Milk")]},
        {"type": "base64", "media_type": "text/csv", "data": base64.b64encode(b"Milk").decode()},
    ],
)
def test_a_document_of_text_is_quoted(source):
    (message,) = history(user(document(source, title="List")))
    assert message["content"] == "<document>\n<title>List</title>\n\nMilk\n\n</document>"


def test_results_follow_in_the_order_of_their_calls_and_their_images_after_them():
    calls = assistant(thinking("Hm"), use("a", "Read", file_path="é"), use("b", "Bash"))
    results = user(text("Go on"), result("b", "No", is_error=True), result("a", [text("A plan"), IMAGE]))
    _, called, first, second, rest = history(user(), calls, results)
    assert (called["content"], called["reasoning_content"], called["reasoning"]) == ("", "Hm", "Hm")
    function = {"name": "Read", "arguments": '{"file_path":"é"}'}
    assert called["tool_calls"][0] == {"id": "a", "type": "function", "function": function}
    said = "A plan\n\n[Image 1, shown in the next user message]"
    assert first == {"role": "tool", "tool_call_id": "a", "content": said}
    assert second == {"role": "tool", "tool_call_id": "b", "content": "Error: No"}
    assert rest["content"] == [text("Image 1 of the tool results:"), IMAGE_PART, text("Go on")]


def test_a_last_message_of_the_assistants_is_a_prefill_unless_it_is_empty():
    assert translate(messages=[user(), assistant(text("{"))]).prefilled
    empty = translate(messages=[user(), assistant(text(""))])
    assert (empty.prefilled, len(empty.chat["messages"])) == (False, 1)


def test_any_piece_of_a_conversation_can_be_counted():
    counted = history(user(result("gone", "Milk")), assistant(use("a", "Read")), max_tokens=None)
    assert [message["role"] for message in counted] == ["tool", "assistant"]


@pytest.mark.parametrize(
    ("choice", "sent", "count", "parallel"),
    [
        (None, "auto", 3, True),
        ({"type": "auto", "disable_parallel_tool_use": True}, "auto", 3, False),
        ({"type": "none"}, "none", 3, True),
        ({"type": "any"}, "required", 3, True),
        ({"type": "tool", "name": "Bash", "disable_parallel_tool_use": True}, "required", 1, False),
    ],
)
def test_a_choice_of_tool_is_a_string(choice, sent, count, parallel):
    chat = translate(tools=[*TOOLS, SEARCH], tool_choice=choice).chat
    assert (chat["tool_choice"], len(chat["tools"]), chat["parallel_tool_calls"]) == (sent, count, parallel)
    assert chat["tools"][0]["function"]["parameters"] == TOOLS[0]["input_schema"]


def test_server_tools_alone_leave_a_chat_without_tools():
    assert translate(tools=[SEARCH], tool_choice={"type": "auto"}).chat == translate().chat


def test_a_tool_keeps_its_examples_and_strictness():
    (tool,) = translate(tools=[TOOLS[0] | {"strict": True, "input_examples": [{"command": "ls"}]}]).chat[
        "tools"
    ]
    assert tool["function"]["description"] == 'Runs a command.\n\nExample input: {"command":"ls"}'
    assert tool["function"]["strict"] is True


def test_a_deferred_tool_is_offered_once_it_is_found_or_added():
    tools = [TOOLS[0], TOOLS[1] | {"defer_loading": True}]
    assert offered(tools=tools) == ["Bash"]
    found = user(result("a", [{"type": "tool_reference", "tool_name": "Read"}]))
    assert offered(tools=tools, messages=[user(), assistant(use("a", "Bash")), found]) == ["Bash", "Read"]
    assert offered(tools=[*tools, {"type": "tool_search_tool_regex_20251119"}]) == ["Bash", "Read"]
    changes = system(
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Bash"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "Read"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[2]}},
    )
    assert offered(tools=tools, messages=[user(), changes]) == ["Read", "WebFetch"]


WORK = [
    *(user(), assistant(thinking("1"), use("a", "Read", file_path="a")), user(result("a", "A"))),
    *(assistant(thinking("2"), text("Done")), user()),
    *(assistant(thinking("3"), use("b", "Bash", command="b")), user(result("b", "B"))),
    *(assistant(thinking("4"), use("c", "Read", file_path="c")), user(result("c", "C"))),
]


def amount(kind, value):
    return {"type": kind, "value": value}


@pytest.mark.parametrize(
    ("keep", "left"), [("all", "1234"), (None, "34"), (amount("thinking_turns", 2), "1234")]
)
def test_the_thinking_of_older_turns_is_cleared(keep, left):
    edited = history(*WORK, context_management={"edits": [{"type": "clear_thinking_20251015", "keep": keep}]})
    assert "".join(message.get("reasoning", "") for message in edited) == left


@pytest.mark.parametrize(
    ("edit", "left"),
    [
        ({"trigger": None}, ["A", "B", "C"]),
        ({}, [CLEARED, CLEARED, "C"]),
        ({"trigger": amount("input_tokens", 10)}, [CLEARED, CLEARED, "C"]),
        ({"exclude_tools": ["Bash"]}, [CLEARED, "B", "C"]),
        ({"clear_at_least": amount("input_tokens", 500)}, ["A", "B", "C"]),
    ],
)
def test_older_results_are_cleared_past_the_trigger(edit, left):
    usual = {
        "type": "clear_tool_uses_20250919",
        "trigger": amount("tool_uses", 2),
        "keep": amount("tool_uses", 1),
    }
    edited = history(*WORK, context_management={"edits": [usual | edit]})
    assert [message["content"] for message in edited if message["role"] == "tool"] == left


def nested(levels):
    return {"a": nested(levels - 1)} if levels else {}


PREFILL = {"messages": [user(), assistant(text("A"))]}
PDF = document({"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="})
CITED = document({"type": "text", "data": "Milk"}, citations={"enabled": True})
REFUSED = [
    ("messages", {"messages": []}),
    ("messages", {"messages": [system(text("A"))]}),
    ("messages", {"messages": [user(), assistant(use("a", "Read"))]}),
    ("messages[0].role", {"messages": [{"role": "tool", "content": "A"}]}),
    ("messages[0].content", {"messages": [{"role": "user"}]}),
    ("messages[0].content[0].text", {"messages": [user(text(5))]}),
    ("messages[0].content[0].type", {"messages": [user(use("a", "Read"))]}),
    ("messages[0].content[0].tool_use_id", {"messages": [user(result("a", "A"))]}),
    ("messages[0].content[0].source", {"messages": [user(PDF)]}),
    (
        "messages[0].content[0].source",
        {"messages": [user(IMAGE | {"source": {"type": "file", "file_id": "f"}})]},
    ),
    (
        "messages[0].content[0].source.url",
        {"messages": [user(IMAGE | {"source": {"type": "url", "url": "a.png"}})]},
    ),
    ("messages[0].content[0].citations", {"messages": [user(CITED)]}),
    ("max_tokens", {"max_tokens": -1}),
    ("stop_sequences[0]", {"stop_sequences": [""]}),
    ("mcp_servers", {"mcp_servers": [{"name": "docs"}]}),
    # Claude Code then asks again without it, and checks the calls itself.
    ("safeguards", {"safeguards": [{"type": "dangerous_tool_use"}]}),
    ("tools[0].input_schema", {"tools": [{"name": "Read"}]}),
    ("tools[0].input_schema", {"tools": [{"name": "Read", "input_schema": nested(150)}]}),
    ("tools[0].type", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
    ("tools[1].name", {"tools": [TOOLS[0], TOOLS[0]]}),
    ("tool_choice", {"tools": [SEARCH], "tool_choice": {"type": "any"}}),
    ("tool_choice.name", {"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}),
    ("tool_choice", PREFILL | {"tools": TOOLS, "tool_choice": {"type": "any"}}),
    ("thinking", PREFILL | {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
    ("output_config.format", PREFILL | {"output_config": {"format": FORMAT}}),
    ("output_config.task_budget", {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}),
    ("context_management.edits[0].type", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
]


@pytest.mark.parametrize(("field", "fields"), REFUSED, ids=[field for field, _ in REFUSED])
def test_a_refusal_names_its_field(field, fields):
    with pytest.raises(ApiError) as refusal:
        translate(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, field)
    assert str(refusal.value).startswith(f"{field}: ")


@pytest.mark.parametrize(
    "value", [b'"\\ud800"', b'"\xff"', b"1e999", b"[" * 5000 + b"]" * 5000], ids=range(4)
)
def test_json_that_cannot_be_passed_on_is_a_400(value):
    body = (
        b'{"model":"m","messages":[{"role":"user","content":"Hi"}],"chat_template_kwargs":{"a":%b}}' % value
    )
    with pytest.raises(ApiError) as refusal:
        MessagesTranslation(body)
    assert refusal.value.status == 400


def places(value):
    """Each (container, key) within a JSON value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_any_value_anywhere_is_translated_or_a_400_that_names_a_field():
    chance = random.Random(1)
    edits = [
        {"type": "clear_thinking_20251015"},
        {"type": "clear_tool_uses_20250919", "clear_tool_inputs": True},
    ]
    edits[1] |= {"trigger": amount("input_tokens", 1), "keep": amount("tool_uses", 1)}
    seeds = [
        claude_code.replay("m", images=True)[-1],
        {"messages": WORK, "context_management": {"edits": edits}},
    ]
    seeds = [
        {"model": "m", "messages": [user()]} | seed for seed in seeds * 10 + [each for _, each in REFUSED]
    ]
    odd = [None, True, -1, 0.5, 10**30, "", "x", [], {}, [None], [[]], [{}], {"type": None}, {"type": "text"}]
    parts = [container[key] for seed in seeds[:2] for container, key in places(seed)]
    refused = 0
    for _ in range(1500):
        request = json.loads(json.dumps(chance.choice(seeds)))
        container, key = chance.choice(list(places(request)))
        if chance.random() < 0.2:
            del container[key]
        else:
            container[key] = copy.deepcopy(chance.choice(chance.choice([odd, parts])))
        try:
            chat = MessagesTranslation(json.dumps(request).encode()).chat
        except ApiError as error:
            refused += 1
            assert error.status == 400
            assert error.param.split(".")[0].split("[")[0] in {*request, "model", "messages"}, error
        else:
            assert json.loads(msgspec.json.encode(chat))["messages"]
    assert 300 < refused < 1300
