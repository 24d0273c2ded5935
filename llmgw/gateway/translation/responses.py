"""Serves OpenAI's Responses API with a chat."""

import secrets
import time
from collections.abc import Mapping

import msgspec

from llmgw.gateway.translation import responses_references as references
from llmgw.gateway.translation.base import Ending, Translation
from llmgw.gateway.translation.responses_choice import read_choice
from llmgw.gateway.translation.responses_fields import Json, read_request
from llmgw.gateway.translation.responses_items import (
    CallItem,
    CarrierItem,
    CustomCallItem,
    FunctionCallItem,
    Item,
    ReasoningItem,
    RefusalItem,
    SearchCallItem,
    TextItem,
)
from llmgw.gateway.translation.responses_request import (
    chat_request,
    engine_fields,
    refuse_unsupported,
    settings,
)
from llmgw.gateway.translation.responses_tools import Tools
from llmgw.gateway.validity import GIVEN_UP
from llmgw.relay.errors import ApiError

_CALLS: dict[str, type[CallItem]] = {
    "function": FunctionCallItem,
    "custom": CustomCallItem,
    "tool_search": SearchCallItem,
}
_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesTranslation(Translation):
    """Turns a Responses request into a chat, and the chat's answer into a response or its events."""

    def __init__(self, request: bytes, headers: Mapping[bytes, bytes] | None = None) -> None:
        super().__init__(request)
        asked = read_request(request)
        refuse_unsupported(asked)
        if isinstance(asked.input, list):
            asked.input = references.resolved(asked.input)
        headers = headers or {}
        self._is_referred_to = references.will_be_sent(asked, headers)
        # Codex sends this header, with the name of whichever program it runs in.
        self.streams_overflow = bool(asked.stream) and b"originator" in headers
        self._tools = Tools(asked)
        self._choice = read_choice(asked, self._tools.names)
        self.chat = chat_request(asked, self._tools, self._choice)
        self.engine_fields = engine_fields(asked)
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "incomplete_details": None,
            "error": None,
            "output": [],
            **settings(asked, self._tools, self._choice),
            "usage": None,
        }
        self._items: list[Item] = []
        self._open: Item | None = None
        self._blank = ""
        """White space that is not yet a message. Models put some between their reasoning and a call."""
        self._sequence_number = 0

    def begin(self, prompt_tokens: int) -> None:
        self._send({"type": "response.created", "response": self._response})
        self._send({"type": "response.in_progress", "response": self._response})

    def reasoning(self, text: str) -> None:
        self._item_of(ReasoningItem).add(text)

    def text(self, text: str) -> None:
        if isinstance(self._open, TextItem):
            self._open.add(text)
        elif text.isspace():
            self._blank += text
        else:
            self._item_of(TextItem).add(self._blank + text)
            self._blank = ""

    def refusal(self, text: str) -> None:
        self._item_of(RefusalItem).add(text)

    def call(self, id: str, name: str) -> None:
        self._close("completed")
        # Not every engine obeys `parallel_tool_calls`.
        if self._choice.parallel is False and self._has(CallItem):
            return
        tool = self._tools.called(name)
        self._start(_CALLS[tool.type](self._send, len(self._items), id, tool))

    def arguments(self, text: str) -> None:
        if self._open is not None:
            self._open.add(text)

    def end(self, ending: Ending) -> None:
        if ending.reason in GIVEN_UP:
            raise ApiError(502, "backend_failed", "the backend gave up before the end of its answer")
        cut_by = _CUT_BY.get(ending.reason)
        if cut_by is None and not self._has(CallItem, RefusalItem):
            if self._choice.mode == "required":
                raise ApiError(
                    502, "backend_failed", "the model called no tool, though `tool_choice` requires it"
                )
            # Agents take an answer without a message for an unfinished turn, and ask again.
            if not self._has(TextItem):
                self._item_of(TextItem).add(self._blank)
        status = "incomplete" if cut_by else "completed"
        self._close(status)
        if self._is_referred_to:
            self._carry_items()
        if cut_by:
            self._finish(status, usage=_usage(ending), incomplete_details={"reason": cut_by})
        else:
            self._finish(status, usage=_usage(ending), completed_at=int(time.time()))

    def fail(self, error: ApiError) -> None:
        """The open item gets no `done` event, on which an agent would run half a call."""
        if self._open is not None:
            self._open.status = "incomplete"
        details = msgspec.json.decode(error.openai_body())["error"]
        # The official client raises for the nested form, though its types have the flat one.
        self._send({**details, "type": "error", "error": details})
        self._finish("failed", error={"code": error.code, "message": str(error)})

    def whole(self) -> bytes:
        return msgspec.json.encode(self._response)

    def _carry_items(self) -> None:
        """A stream gives an item's id before its text, so there one more item, which is empty, carries them all."""
        items = [item for item in self._items if references.needs_carrying(item.json())]
        if not self.chat.get("stream"):
            for item in items:
                item.id = references.carrying(item.id, [item.json()])
        elif items:
            carrier = CarrierItem(self._send, len(self._items))
            carrier.id = references.carrying(carrier.id, [item.json() for item in items])
            self._start(carrier)
            self._close("completed")

    def _has(self, *kinds: type) -> bool:
        return any(isinstance(item, kinds) for item in self._items)

    def _item_of(self, kind: type[ReasoningItem | TextItem | RefusalItem]) -> Item:
        if isinstance(self._open, kind):
            return self._open
        self._close("completed")
        return self._start(kind(self._send, len(self._items)))

    def _start(self, item: Item) -> Item:
        self._items.append(item)
        self._open = item
        item.open()
        return item

    def _close(self, status: str) -> None:
        if self._open is not None:
            self._open.close(status)
            self._open = None

    def _finish(self, status: str, **fields: object) -> None:
        self._response.update(fields, status=status, output=[item.json() for item in self._items])
        self._send({"type": f"response.{status}", "response": self._response})

    def _send(self, event: Json) -> None:
        event["sequence_number"] = self._sequence_number
        self._sequence_number += 1
        self._emit(event)


def _usage(ending: Ending) -> Json:
    return {
        "input_tokens": ending.prompt_tokens,
        "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": ending.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
    }
