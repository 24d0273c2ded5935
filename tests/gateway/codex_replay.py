"""The requests of a Codex session, in the shapes that Codex 0.177 and earlier releases send. The words are our own."""

import base64
import struct
import zlib

HEADERS = {"originator": "codex_cli_rs"}
SESSION = "0199c0de-0000-7000-8000-000000000001"
PATCH = '*** Begin Patch\n*** Add File: hello.txt\n+héllo "world"\n*** End Patch\n'
PATCH_GRAMMAR = 'start: "*** Begin Patch\\n" line+ "*** End Patch\\n"\nline: /.+/ "\\n"'


def _png() -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0))
    image = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(4))) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(image).decode()


IMAGE = _png()


def _parameters(*names: str) -> dict:
    properties = {name: {"type": "string"} for name in names}
    return {
        "type": "object",
        "properties": properties,
        "required": list(names),
        "additionalProperties": False,
    }


def _function(name: str, description: str, *arguments: str) -> dict:
    parameters = _parameters(*arguments)
    return {
        "type": "function",
        "name": name,
        "description": description,
        "strict": False,
        "parameters": parameters,
    }


def _namespace(name: str, *tools: dict) -> dict:
    return {"type": "namespace", "name": name, "description": f"The tools of {name}.", "tools": list(tools)}


def _message(role: str, *texts: str) -> dict:
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}


def _call(call_id: str, name: str, arguments: str, **fields: str) -> dict:
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **fields}


def _output(id: str, output: str | list) -> dict:
    return {"type": "function_call_output", "call_id": id, "output": output}


_EXEC = _function("exec_command", "Runs a command.", "cmd")
_APPLY_PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}
TOOLS = [
    _EXEC,
    _APPLY_PATCH,
    _function("view_image", "Shows an image.", "path"),
    _namespace("mcp__notes__", _function("find", "Finds a note.", "words")),
    {
        "type": "tool_search",
        "execution": "client",
        "description": "Finds tools.",
        "parameters": _parameters("query"),
    },
    {"type": "web_search", "external_web_access": False},
]

_INSTRUCTIONS = "You are a coding agent. Be brief."
_OPENING = [
    _message("developer", "<permissions>You may write in /project.</permissions>", "<skills>None.</skills>"),
    _message("user", "<environment_context><cwd>/project</cwd></environment_context>"),
    _message("user", "Add a greeting."),
]
_STEPS = [
    [
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": "I should look first."}],
            "content": None,
            "encrypted_content": None,
        },
        _message("assistant", "I will look around."),
        _call("call_ls", "exec_command", '{"cmd":"ls"}', id="fc_1", status="completed"),
        _call("call_find", "find", '{"words":"greeting"}', namespace="mcp__notes__"),
        _output("call_ls", "README.md\n"),
        _output("call_find", [{"type": "input_text", "text": "No such note."}]),
    ],
    [
        {
            "type": "custom_tool_call",
            "status": "completed",
            "call_id": "call_patch",
            "name": "apply_patch",
            "input": PATCH,
        },
        {"type": "custom_tool_call_output", "call_id": "call_patch", "output": "A hello.txt\n"},
    ],
    [
        _message("assistant", "I added hello.txt."),
        _message("developer", "<permissions>You may now only read.</permissions>"),
        _message("user", "What is our goal?"),
    ],
    [
        {
            "type": "tool_search_call",
            "call_id": "call_search",
            "execution": "client",
            "arguments": {"query": "goal"},
        },
        {
            "type": "tool_search_output",
            "call_id": "call_search",
            "status": "completed",
            "execution": "client",
            "tools": [
                _namespace("goals", {**_function("get_goal", "Gives the goal."), "defer_loading": True})
            ],
        },
    ],
]
_IMAGE_STEP = [
    _call("call_view", "view_image", '{"path":"logo.png"}'),
    _output("call_view", [{"type": "input_image", "image_url": IMAGE, "detail": "original"}]),
]


def _request(model: str, items: list[dict], **fields: object) -> dict:
    return {
        "model": model,
        "stream": True,
        "input": list(items),
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": SESSION,
        "client_metadata": {"session_id": SESSION, "turn_id": str(len(items))},
        **fields,
    }


def requests(model: str, *, images: bool = False) -> list[dict]:
    """Each repeats the one before and adds to it. None limits the answer. `images` needs a model that sees."""
    items = list(_OPENING)
    session = []
    for step in [[], *_STEPS, *([_IMAGE_STEP] if images else [])]:
        items += step
        session.append(_request(model, items, instructions=_INSTRUCTIONS, tools=TOOLS))
    return session


def subagent_request(model: str) -> dict:
    """The form for a model with one of OpenAI's newer names, in which the tools and the instructions are items."""
    task = [
        {"type": "input_text", "text": "A new task:"},
        {"type": "encrypted_content", "encrypted_content": "Count the files."},
    ]
    items = [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [_namespace("functions", _EXEC, _APPLY_PATCH)],
        },
        _message("developer", _INSTRUCTIONS),
        *_OPENING,
        {"type": "agent_message", "author": "/root", "recipient": "/root/counter", "content": task},
    ]
    reasoning = {"effort": "low", "context": "all_turns"}
    return _request(model, items, parallel_tool_calls=False, reasoning=reasoning, text={"verbosity": "low"})
