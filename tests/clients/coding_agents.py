"""Replays of Claude Code's and Codex's requests. Each also offers the one tool that the model calls."""

import json

import httpx
import pytest

from tests.clients.coder import ANTHROPIC_TOOL, FUNCTION, NAME
from tests.clients.official import prompt_tokens
from tests.clients.schema import events_of
from tests.clients.small_models import CHAT, TOO_LONG
from tests.gateway import claude_code_replay, codex_replay
from tests.support.cluster import PLAIN_HTTP
from tests.support.real_engines.tool_caller import ARGUMENTS, CUSTOM, NAMESPACE, REPORT, TOOL

CLAUDE_TOOLS = [*claude_code_replay.TOOLS, ANTHROPIC_TOOL]
CODEX_TOOL = {"type": "function", "strict": False, **FUNCTION}


def _message(caller, request):
    """Sends the request as it is, to the path and with the headers that Claude Code uses."""
    messages = caller.anthropic.beta.messages
    asked = {name: request[name] for name in ("model", "messages", "max_tokens")}
    asked |= {"extra_body": request, "extra_headers": claude_code_replay.HEADERS}
    if not request.get("stream"):
        return messages.create(**asked)
    with messages.stream(**asked) as stream:
        return stream.get_final_message()


class ClaudeCode:
    """Tests a session, and the requests that go with it."""

    def test_claude_code_calls_a_tool_and_its_next_turn_finds_the_cache(self, caller):
        session = claude_code_replay.Session(NAME, tools=CLAUDE_TOOLS)
        first = _message(caller, session.request())
        call = first.content[-1]
        assert (first.stop_reason, call.name, call.input) == ("tool_use", TOOL, ARGUMENTS)
        session.answered([block.to_dict(exclude_none=True) for block in first.content])
        session.say([claude_code_replay.result(call.id, "sunny")])
        second = _message(caller, session.request())
        assert (second.stop_reason, second.content[-1].text) == ("end_turn", REPORT)
        # vLLM caches whole blocks, which on the CPU have 128 tokens.
        assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) - 128

    def test_each_request_of_a_claude_code_session_is_answered(self, caller):
        _, *later = claude_code_replay.replay(NAME)
        answers = [_message(caller, request) for request in later]
        assert {(each.stop_reason, each.content[-1].text) for each in answers} == {("end_turn", REPORT)}
        sizes = [prompt_tokens(each.usage) for each in answers]
        assert sizes == sorted(set(sizes))

    def test_claude_code_checks_its_key_and_counts_its_tools(self, caller):
        check, _ = claude_code_replay.side_requests(NAME)
        assert _message(caller, check).stop_reason == "max_tokens"
        count = caller.anthropic.beta.messages.count_tokens
        words, tools = (count(**request).input_tokens for request in claude_code_replay.counts(NAME))
        assert 0 < words < 100 < tools


class ClaudeCodeTitle:
    """Tests the request with which Claude Code names a session."""

    def test_claude_code_gets_a_title_that_fits_its_schema(self, caller):
        _, request = claude_code_replay.side_requests(CHAT)
        answer = json.loads(_message(caller, request | {"temperature": 0}).content[0].text)
        assert list(answer) == ["title"]
        assert 0 < len(answer["title"]) <= 20


def _events(cluster, caller, request):
    headers = {"authorization": f"Bearer {caller.openai.api_key}", **codex_replay.HEADERS}
    answer = httpx.post(f"{cluster.url}/responses", json=request, headers=headers, timeout=300, **PLAIN_HTTP)
    assert answer.status_code == 200, answer.text
    return events_of(answer.text)


def _items(cluster, caller, request):
    """Codex takes an answer's items from the events that end them, and fails without `response.completed`."""
    events = _events(cluster, caller, request)
    assert events[-1]["type"] == "response.completed"
    return [event["item"] for event in events if event["type"] == "response.output_item.done"]


class CodexOverflow:
    """Tests the only form in which Codex knows an overflow. To it, a 400 is just a bad request."""

    def test_codex_is_told_of_an_overflow_by_a_stream_that_fails(self, cluster, caller):
        *_, last = _events(cluster, caller, {"model": CHAT, "input": TOO_LONG, "stream": True})
        assert (last["type"], last["response"]["error"]["code"]) == (
            "response.failed",
            "context_length_exceeded",
        )


class Codex:
    """Tests a session, with its custom and namespaced tools."""

    def test_codex_calls_a_tool_and_reads_its_result(self, cluster, caller):
        request, *_ = codex_replay.requests(NAME)
        request["tools"] = [*request["tools"], CODEX_TOOL]
        *_, call = items = _items(cluster, caller, request)
        assert (call["type"], call["name"]) == ("function_call", TOOL)
        assert json.loads(call["arguments"]) == ARGUMENTS
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"}
        request["input"] += [*items, result]
        assert _items(cluster, caller, request)[-1]["content"][0]["text"] == REPORT

    @pytest.mark.parametrize(
        ("kind", "namespace"), [("custom", None), ("function", NAMESPACE), ("custom", NAMESPACE)]
    )
    def test_codex_calls_a_custom_or_namespaced_tool_and_reads_its_result(
        self, cluster, caller, kind, namespace
    ):
        tool = {"type": "custom", "name": TOOL, "description": CUSTOM} if kind == "custom" else CODEX_TOOL
        request, *_ = codex_replay.requests(NAME)
        group = {"type": "namespace", "name": namespace, "description": "The sky.", "tools": [tool]}
        request["tools"] = [*request["tools"], group if namespace else tool]
        *_, call = items = _items(cluster, caller, request)
        assert (call["name"], call.get("namespace")) == (TOOL, namespace)
        if kind == "custom":
            assert (call["type"], call["input"]) == ("custom_tool_call", ARGUMENTS["city"])
        else:
            assert (call["type"], json.loads(call["arguments"])) == ("function_call", ARGUMENTS)
        result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "sunny"}
        request["input"] += [*items, result]
        assert _items(cluster, caller, request)[-1]["content"][0]["text"] == REPORT

    def test_each_request_of_a_codex_session_is_answered(self, cluster, caller):
        _, *later = codex_replay.requests(NAME)
        texts = [_items(cluster, caller, request)[-1]["content"][0]["text"] for request in later]
        assert texts == [REPORT] * len(later)

    def test_a_codex_subagent_calls_a_tool_that_came_as_an_item(self, cluster, caller):
        request = codex_replay.subagent_request(NAME)
        request["input"][0]["tools"].append(CODEX_TOOL)
        *_, call = _items(cluster, caller, request)
        assert (call["type"], call["name"], json.loads(call["arguments"])) == (
            "function_call",
            TOOL,
            ARGUMENTS,
        )
