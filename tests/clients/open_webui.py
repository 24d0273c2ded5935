"""Requests in the shape of those that Open WebUI 0.12 sends. The words are this project's own."""

import json

import httpx

from tests.clients.coder import FUNCTION, NAME, QUESTION
from tests.clients.small_models import CHAT, EMBED
from tests.support.cluster import PLAIN_HTTP
from tests.support.real_engines.tool_caller import ARGUMENTS, GREETING, REPORT, THOUGHT, TOOL

_SEARCH = {"words": {"type": "string"}, "count": {"type": "integer", "default": 5, "minimum": 1}}
_FUNCTIONS = [
    {"name": "clock", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}},
    {"name": "find_notes", "parameters": {"type": "object", "properties": _SEARCH, "required": ["words"]}},
    FUNCTION,
]
TOOLS = [{"type": "function", "function": function} for function in _FUNCTIONS]
"""It offers tools of its own in every chat, unless they are turned off for the model."""


def _send(cluster, caller, path, body=None):
    headers = {"authorization": f"Bearer {caller.openai.api_key}"}
    method = "POST" if body else "GET"
    return httpx.request(method, cluster.url + path, json=body, headers=headers, timeout=300, **PLAIN_HTTP)


def _deltas(cluster, caller, *messages):
    body = {"stream": True, "model": NAME, "messages": messages, "tools": TOOLS}
    answer = _send(cluster, caller, "/chat/completions", body)
    assert answer.headers["content-type"].startswith("text/event-stream"), answer.text
    *chunks, last = (
        line.removeprefix("data: ") for line in answer.text.splitlines() if line.startswith("data:")
    )
    assert last == "[DONE]"
    return [choice["delta"] for chunk in chunks for choice in json.loads(chunk)["choices"]]


def _joined(pieces, *names):
    return "".join(piece.get(name) or "" for piece in pieces for name in names)


class OpenWebUi:
    """Tests a chat, and the request for its title."""

    def test_open_webui_finds_the_model_calls_a_tool_and_reads_its_result(self, cluster, caller):
        assert NAME in [model["id"] for model in _send(cluster, caller, "/models").json()["data"]]
        deltas = _deltas(cluster, caller, QUESTION)
        assert _joined(deltas, "reasoning_content", "reasoning") == THOUGHT
        pieces = [piece for delta in deltas for piece in delta.get("tool_calls") or ()]
        functions = [piece["function"] for piece in pieces]
        function = {name: _joined(functions, name) for name in ("name", "arguments")}
        assert (function["name"], json.loads(function["arguments"])) == (TOOL, ARGUMENTS)
        call = {"id": pieces[0]["id"], "type": "function", "function": function}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}
        assert _joined(_deltas(cluster, caller, QUESTION, turn, result), "content") == REPORT

    def test_open_webui_gets_a_title(self, cluster, caller):
        body = {"model": NAME, "messages": [QUESTION], "stream": False, "max_tokens": 1000}
        answer = _send(cluster, caller, "/chat/completions", body).json()
        assert answer["choices"][0]["message"]["content"] == GREETING


class OpenWebUiDocuments:
    """Tests the vectors of documents, and a model that cannot call tools."""

    def test_open_webui_gets_a_list_of_numbers_for_each_text(self, cluster, caller):
        answer = _send(cluster, caller, "/embeddings", {"input": ["A cat.", "A tax."], "model": EMBED}).json()
        assert [len(item["embedding"]) for item in answer["data"]] == [384, 384]

    def test_open_webui_is_told_that_a_model_cannot_call_its_tools(self, cluster, caller):
        body = {"stream": True, "model": CHAT, "messages": [QUESTION], "tools": TOOLS}
        answer = _send(cluster, caller, "/chat/completions", body)
        assert (answer.status_code, answer.json()["error"]["code"]) == (400, "tools_not_supported")
