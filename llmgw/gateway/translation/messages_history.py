"""Turns the conversation of a Messages request into a chat's messages.

What a client moves from turn to turn leaves no trace, so each chat begins with the last one and finds it cached.
"""

import base64
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from llmgw.gateway.translation import messages_schema as schema
from llmgw.gateway.translation.base import REASONING_FIELDS
from llmgw.gateway.translation.messages_schema import invalid

ChatMessage = dict[str, Any]
Part = str | dict[str, Any]
"""Text, or a chat's part for an image."""
Placed = tuple[str, schema.Tagged]
"""A block, after its path in the request."""

SIGNATURE = "llmgw:"
"""Clients need a signature on each thinking block. Reasoning that they asked not to see follows it, in base64."""
_BILLING = "x-anthropic-billing-header:"


def chat_messages(request: schema.Request) -> list[ChatMessage]:
    chat = _system(_blocks(request.system, "system"))
    calls: list[str] = []
    # Neighbours of one role are one turn, and some templates insist that roles alternate.
    for role, messages in groupby(_shown(request.messages), lambda each: type(each[1])):
        blocks = [block for at, message in messages for block in _blocks(message.content, f"{at}.content")]
        if role is schema.System:
            chat += _system(blocks)
        elif role is schema.Assistant:
            chat.append(_assistant(blocks))
            calls = [block.id for _, block in blocks if isinstance(block, schema.ToolUse)]
        else:
            if request.max_tokens is not None:
                _check_results(blocks, calls)
            chat += _user(blocks, calls)
    return chat


def _shown(
    messages: list[schema.User | schema.Assistant | schema.System],
) -> Iterator[tuple[str, schema.User | schema.Assistant | schema.System]]:
    last_user = max((n for n, each in enumerate(messages) if isinstance(each, schema.User)), default=0)
    for number, message in enumerate(messages):
        expires = isinstance(message, schema.System) and message.clear_at == "next_user_message"
        if not expires or number >= last_user:
            yield f"messages[{number}]", message


def _blocks(content: str | Sequence[schema.Tagged] | None, at: str) -> list[Placed]:
    if isinstance(content, str):
        return [(at, schema.Text(content))]
    return [(f"{at}[{number}]", block) for number, block in enumerate(content or ())]


def _joined(texts: Sequence[Part]) -> str:
    return "\n\n".join(text for text in texts if text and isinstance(text, str))


def _system(blocks: list[Placed]) -> list[ChatMessage]:
    text = _joined([_unbilled(block.text) for _, block in blocks if isinstance(block, schema.Text)])
    return [{"role": "system", "content": text}] if text else []


def _unbilled(text: str) -> str:
    """Only the line goes, since a proxy may have joined Claude Code's blocks into one."""
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


def _assistant(blocks: list[Placed]) -> ChatMessage:
    texts, thoughts, calls = [], [], []
    for at, block in blocks:
        if isinstance(block, schema.Text):
            texts.append(block.text)
        elif isinstance(block, schema.Thinking):
            thoughts.append(block.thinking or _omitted_thought(block.signature or "", at))
        elif isinstance(block, schema.ToolUse):
            schema.check_depth(block.input, f"{at}.input")
            function = {"name": block.name, "arguments": msgspec.json.encode(block.input).decode()}
            calls.append({"id": block.id, "type": "function", "function": function})
    message: ChatMessage = {"role": "assistant", "content": _joined(texts)}
    if thought := _joined(thoughts):
        message.update(dict.fromkeys(REASONING_FIELDS, thought))
    if calls:
        message["tool_calls"] = calls
    return message


def _omitted_thought(signature: str, at: str) -> str:
    if not signature.startswith(SIGNATURE):
        return ""
    return _from_base64(signature.removeprefix(SIGNATURE), f"{at}.signature")


def _from_base64(data: str, at: str) -> str:
    try:
        return base64.b64decode(data, validate=True).decode()
    except ValueError:
        raise invalid(at, "it is not UTF-8 text in base64") from None


def _check_results(blocks: list[Placed], calls: list[str]) -> None:
    known = set(calls)
    for at, block in blocks:
        if isinstance(block, schema.ToolResult) and block.tool_use_id not in known:
            raise invalid(f"{at}.tool_use_id", "the assistant's last message has no `tool_use` with this id")


def _user(blocks: list[Placed], calls: list[str]) -> list[ChatMessage]:
    results = [(at, block) for at, block in blocks if isinstance(block, schema.ToolResult)]
    # Most templates show no ids, so a model matches results to calls by their order.
    order = {id: number for number, id in enumerate(calls)}
    results.sort(key=lambda result: order.get(result[1].tool_use_id, 0))
    chat: list[ChatMessage] = []
    parts: list[Part] = []
    for at, result in results:
        message, images = _tool_message(result, at, images_before=len(parts) // 2)
        chat.append(message)
        parts += images
    parts += [part for part in _parts(blocks) if part]
    if parts or not results:
        chat.append({"role": "user", "content": _content(parts)})
    return chat


def _tool_message(result: schema.ToolResult, at: str, images_before: int) -> tuple[ChatMessage, list[Part]]:
    """A tool's message cannot hold images. They are returned, each after its label, for the user's next one."""
    texts: list[str] = []
    images: list[Part] = []
    for part in _parts(_blocks(result.content, f"{at}.content")):
        if isinstance(part, str):
            texts.append(part)
        else:
            number = images_before + len(images) // 2 + 1
            texts.append(f"[Image {number}, shown in the next user message]")
            images += [f"Image {number} of the tool results:", part]
    text = _joined(texts)
    if result.is_error or result.status == "failed":
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}, images


def _content(parts: list[Part]) -> str | list[dict[str, Any]]:
    if all(isinstance(part, str) for part in parts):
        return _joined(parts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _parts(blocks: list[Placed]) -> Iterator[Part]:
    for at, block in blocks:
        if isinstance(block, schema.Text):
            yield block.text
        elif isinstance(block, schema.Image):
            yield {"type": "image_url", "image_url": {"url": _image_url(block, at)}}
        elif isinstance(block, schema.ToolReference):
            yield f"The tool {block.tool_name} is now available."
        elif isinstance(block, schema.Document | schema.SearchResult):
            yield from _document(block, at)


def _image_url(image: schema.Image, at: str) -> str:
    source = image.source
    if isinstance(source, schema.FileSource):
        raise invalid(f"{at}.source", "llmgw stores no files; send the image itself, in base64")
    if isinstance(source, schema.UrlSource):
        return source.url
    if not source.media_type.startswith("image/"):
        raise invalid(f"{at}.source.media_type", "it must be an image's, such as image/png")
    return f"data:{source.media_type};base64,{source.data}"


def _document(block: schema.Document | schema.SearchResult, at: str) -> list[Part]:
    if block.citations and block.citations.enabled:
        raise invalid(f"{at}.citations", "this model cannot give citations; leave the field out")
    if isinstance(block, schema.SearchResult):
        labels = {"title": block.title, "source": block.source, "context": None}.items()
        body = _blocks(block.content, f"{at}.content")
    else:
        labels = {"title": block.title, "context": block.context}.items()
        body = _document_body(block, f"{at}.source")
    head = "".join(f"\n<{name}>{value}</{name}>" for name, value in labels if value)
    return [f"<document>{head}", *_parts(body), "</document>"]


def _document_body(document: schema.Document, at: str) -> list[Placed]:
    source = document.source
    if isinstance(source, schema.TextSource):
        return _blocks(source.data, at)
    if isinstance(source, schema.BlocksSource):
        return _blocks(source.content, f"{at}.content")
    if isinstance(source, schema.Base64Source) and source.media_type.startswith("text/"):
        return _blocks(_from_base64(source.data, f"{at}.data"), at)
    raise invalid(
        at, "this model reads no PDFs, links or stored files; send the text, or the pages as images"
    )
