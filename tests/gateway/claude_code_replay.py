"""Requests in the shape of those that Claude Code 2.1 sends. The words are this project's own.

`Session` holds a conversation with a real model, and `replay` is a fixed one. As in Claude Code, the billing block
changes on each request, `cache_control` moves to the last message, a text is a string once it has lost that, a
`system` message follows the first question, and the results of parallel calls come in any order.
"""

import copy
import json

PATH, COUNT_PATH = "/v1/messages?beta=true", "/v1/messages/count_tokens?beta=true"
HEADERS = {
    "anthropic-version": "2023-06-01",
    "anthropic-beta": "claude-code-20250219,interleaved-thinking-2025-05-14,context-management-2025-06-27",
}
CACHED = {"cache_control": {"type": "ephemeral"}}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}


def text(words):
    return {"type": "text", "text": words}


def tool(name, description, **properties):
    """The first property is required."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object"}
    schema |= {"properties": properties, "required": list(properties)[:1], "additionalProperties": False}
    return {"name": name, "description": description, "input_schema": schema}


TOOLS = [
    tool("Bash", "Runs a command.", command={"type": "string"}, timeout={"type": "number"}),
    tool(
        "Read",
        "Reads a file.",
        file_path={"type": "string", "description": "An absolute path."},
        limit={"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
    ),
    tool("WebFetch", "Reads a page.", url={"type": "string", "format": "uri"}),
]


def use(id, name, **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def result(id, content, **more):
    return {"tool_use_id": id, "type": "tool_result", "content": content, **more}


class Session:
    """One conversation. Send `request()`, give its answer's blocks to `answered`, and go on with `say`."""

    def __init__(self, model, question="What is in notes.txt?", tools=TOOLS):
        self.model, self.tools, self.sent = model, tools, 0
        self.messages = [
            {
                "role": "user",
                "content": [text("<system-reminder>\nBe brief.\n</system-reminder>"), text(question)],
            },
            {"role": "system", "content": "# Environment\nThe working directory is /project."},
        ]

    def answered(self, blocks):
        self.messages.append({"role": "assistant", "content": blocks})

    def say(self, content):
        """`content` is a text, or blocks such as `result`s."""
        self.messages.append({"role": "user", "content": content})

    def request(self, **changes):
        self.sent += 1
        messages = copy.deepcopy(self.messages)
        if isinstance(messages[-1]["content"], str):
            messages[-1]["content"] = [text(messages[-1]["content"])]
        messages[-1]["content"][-1] |= CACHED
        billing = (
            f"x-anthropic-billing-header: cc_version=2.1.358.81b; cc_entrypoint=cli; cch={self.sent:05x};"
        )
        return {
            "model": self.model,
            "messages": messages,
            "system": [
                text(billing),
                text("You are a coding agent.") | CACHED,
                text("\nUse tools.") | CACHED,
            ],
            "tools": self.tools,
            "metadata": {"user_id": json.dumps({"device_id": "d1", "account_uuid": "", "session_id": "s1"})},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "stream": True,
            **changes,
        }


def replay(model, *, images=False):
    """The requests of a session, in order. With `images`, the last needs a model that can see."""
    session = Session(model)
    requests = [session.request()]
    thought = {"type": "thinking", "thinking": "Both files matter.", "signature": "c2lnbmVk"}
    reads = [use(f"toolu_{name}", "Read", file_path=f"/project/{name}.txt") for name in ("notes", "todo")]
    session.answered([thought, text("I will read them."), *reads])
    session.say([result("toolu_todo", "No such file.", is_error=True), result("toolu_notes", "1\tBuy milk.")])
    requests.append(session.request())
    session.answered([{"type": "redacted_thinking", "data": "c2VhbGVk"}, text("It says to buy milk.")])
    session.say("Now list the folder.")
    requests.append(session.request())
    session.answered([use("toolu_ls", "Bash", command="ls")])
    session.say(
        [result("toolu_ls", [text("notes.txt\nplan.png")]), text("<system-reminder>Go on.</system-reminder>")]
    )
    requests.append(session.request())
    if images:
        session.answered([use("toolu_plan", "Read", file_path="/project/plan.png")])
        session.say([result("toolu_plan", [IMAGE])])
        requests.append(session.request())
    return requests


def counts(model):
    """For `COUNT_PATH`. To show how the context is used, Claude Code counts its parts one by one."""
    return [
        {"model": model, "messages": [{"role": "user", "content": "You are a coding agent."}], "tools": []},
        {"model": model, "messages": [{"role": "user", "content": "x"}], "tools": TOOLS},
    ]


def side_requests(model):
    """What it asks beside the conversation: a check of the key with one token, and a title."""
    schema = {"type": "object", "properties": {"title": {"type": "string", "maxLength": 20}}}
    schema |= {"required": ["title"], "additionalProperties": False}
    return [
        {"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": "test"}]},
        {
            "model": model,
            "max_tokens": 32000,
            "system": [text("Give the session a title.")],
            "messages": [{"role": "user", "content": [text("What is in notes.txt?")]}],
            "tools": [],
            "temperature": 1,
            "output_config": {"format": {"type": "json_schema", "schema": schema}},
            "stream": True,
        },
    ]
