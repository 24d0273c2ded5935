"""The items of a response's output, each with the events that stream it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec

from llmgw.gateway.translation.responses_custom import CustomInput
from llmgw.gateway.translation.responses_fields import Json, without_nulls
from llmgw.gateway.translation.responses_tools import Called
from llmgw.gateway.usage import UNREADABLE

Send = Callable[[Json], None]


class Item(ABC):
    """One item of the output, which is opened, added to and closed."""

    PREFIX: str
    """Of its id."""

    def __init__(self, send: Send, index: int) -> None:
        self._send = send
        self._index = index
        self.id = f"{self.PREFIX}_{secrets.token_hex(16)}"
        self._pieces: list[str] = []
        self.status = "in_progress"

    def open(self) -> None:
        self._send({"type": "response.output_item.added", "output_index": self._index, "item": self.json()})

    @abstractmethod
    def add(self, text: str) -> None: ...

    def close(self, status: str) -> None:
        self.status = status
        self._send({"type": "response.output_item.done", "output_index": self._index, "item": self.json()})

    @abstractmethod
    def json(self) -> Json: ...

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _event(self, type: str, **fields: object) -> None:
        self._send({"type": type, "item_id": self.id, "output_index": self._index, **fields})


class ReasoningItem(Item):
    """The model's reasoning. It goes as the summary, the only form that every client shows and sends back."""

    PREFIX = "rs"

    def open(self) -> None:
        super().open()
        self._event("response.reasoning_summary_part.added", summary_index=0, part=self._part())

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._event("response.reasoning_summary_text.delta", summary_index=0, delta=text)

    def close(self, status: str) -> None:
        self._event("response.reasoning_summary_text.done", summary_index=0, text=self._text)
        self._event("response.reasoning_summary_part.done", summary_index=0, part=self._part())
        super().close(status)

    def json(self) -> Json:
        summary = [self._part()] if self._pieces else []
        # The Vercel AI SDK sends back no reasoning that lacks `encrypted_content`.
        return {"type": "reasoning", "id": self.id, "summary": summary, "encrypted_content": ""}

    def _part(self) -> Json:
        return {"type": "summary_text", "text": self._text}


class CarrierItem(Item):
    """Reasoning with no text, of which only the id matters. Clients keep it and show nothing."""

    PREFIX = "rs"

    def add(self, text: str) -> None:
        raise AssertionError("it holds no text")

    def json(self) -> Json:
        return {"type": "reasoning", "id": self.id, "summary": [], "encrypted_content": ""}


class _Message(Item):
    """A message of the assistant's, with one part."""

    PREFIX = "msg"

    def open(self) -> None:
        super().open()
        self._event("response.content_part.added", content_index=0, part=self._part())

    def close(self, status: str) -> None:
        self._event("response.content_part.done", content_index=0, part=self._part())
        super().close(status)

    def json(self) -> Json:
        content = [self._part()] if self._pieces else []
        return {
            "type": "message",
            "id": self.id,
            "status": self.status,
            "role": "assistant",
            "content": content,
        }

    @abstractmethod
    def _part(self) -> Json: ...


class TextItem(_Message):
    """What the model says."""

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._event("response.output_text.delta", content_index=0, delta=text, logprobs=())

    def close(self, status: str) -> None:
        self._event("response.output_text.done", content_index=0, text=self._text, logprobs=())
        super().close(status)

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": (), "logprobs": ()}


class RefusalItem(_Message):
    """What the model says in place of an answer."""

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._event("response.refusal.delta", content_index=0, delta=text)

    def close(self, status: str) -> None:
        self._event("response.refusal.done", content_index=0, refusal=self._text)
        super().close(status)

    def _part(self) -> Json:
        return {"type": "refusal", "refusal": self._text}


class CallItem(Item):
    """A call of one of the client's tools."""

    def __init__(self, send: Send, index: int, call_id: str, tool: Called) -> None:
        super().__init__(send, index)
        self._call = without_nulls(call_id=call_id, name=tool.name, namespace=tool.namespace)

    def _shared(self) -> Json:
        return {"id": self.id, **self._call, "status": self.status}


class FunctionCallItem(CallItem):
    """A call of a function."""

    PREFIX = "fc"

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._event("response.function_call_arguments.delta", delta=text)

    def close(self, status: str) -> None:
        # Clients parse the arguments, and some engines give none for a function that takes none.
        if status == "completed" and not self._text.strip():
            self.add("{}")
        self._event("response.function_call_arguments.done", name=self._call["name"], arguments=self._text)
        super().close(status)

    def json(self) -> Json:
        return {"type": "function_call", **self._shared(), "arguments": self._text}


class CustomCallItem(CallItem):
    """A call of a custom tool, whose input is plain text."""

    PREFIX = "ctc"

    def __init__(self, send: Send, index: int, call_id: str, tool: Called) -> None:
        super().__init__(send, index, call_id, tool)
        self._input = CustomInput()

    def add(self, text: str) -> None:
        self._add_input(self._input.feed(text))

    def close(self, status: str) -> None:
        if status == "completed":
            self._add_input(self._input.rest())
        self._event("response.custom_tool_call_input.done", input=self._text)
        super().close(status)

    def json(self) -> Json:
        return {"type": "custom_tool_call", **self._shared(), "input": self._text}

    def _add_input(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._event("response.custom_tool_call_input.delta", delta=text)


class SearchCallItem(CallItem):
    """A search for more tools, which the client runs. Its arguments are an object, and have no events."""

    PREFIX = "tsc"

    def add(self, text: str) -> None:
        self._pieces.append(text)

    def json(self) -> Json:
        try:
            arguments = msgspec.json.decode(self._text, type=Json)
        except UNREADABLE:
            arguments = {}
        return {
            "type": "tool_search_call",
            "id": self.id,
            "call_id": self._call["call_id"],
            "execution": "client",
            "arguments": arguments,
            "status": self.status,
        }
