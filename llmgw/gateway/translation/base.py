"""What the translation of each API does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from llmgw.relay.errors import ApiError

REASONING_FIELDS = ("reasoning_content", "reasoning")
"""llama.cpp and SGLang read the first name, and vLLM the second."""


def thinking_switches(thinks: bool) -> dict[str, Any]:
    """For `chat_template_kwargs`. DeepSeek's and Kimi's templates call the switch `thinking`."""
    return {"enable_thinking": thinks, "thinking": thinks}


@dataclass(frozen=True, slots=True)
class Ending:
    """How a chat's answer ended, and what it used."""

    reason: str
    """The chat's `finish_reason`."""
    stop_sequence: str | None = None
    """The one that ended it, where the engine says which."""
    prompt_tokens: int = 0
    """With the cached ones."""
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class Translation(ABC):
    """Turns one request into a chat, and that chat's answer into the client's.

    A whole answer and a stream are told in the same way: `begin`, the parts in order, and `end`. A call's
    `arguments` follow it with nothing between. Parts of one kind that follow each other belong together.
    """

    def __init__(self, request: bytes, headers: Mapping[bytes, bytes] | None = None) -> None:
        """Raises `ApiError` for what a chat cannot express. `request` is a JSON object with a `model`."""
        self.chat: dict[str, Any] = {}
        """The chat's request, with the client's `model` and `stream`, and no `stream_options`."""
        self.prefilled = False
        """The chat ends with the start of the assistant's answer, from which the engine is to go on."""
        self.may_repeat_prefill = False
        """The answer may begin with that start again. The gateway clears it for an engine that never does."""
        self.engine_fields: dict[str, Any] = {}
        """To add to `chat` for an engine that llmgw runs. Another server may refuse them."""
        self.streams_overflow = False
        """The client knows an overflow only as the end of a stream, and not as a status."""
        self._events: list[bytes] = []

    @abstractmethod
    def begin(self, prompt_tokens: int) -> None:
        """The count is 0 unless the backend has given it with its first chunk."""

    @abstractmethod
    def reasoning(self, text: str) -> None: ...

    @abstractmethod
    def text(self, text: str) -> None: ...

    @abstractmethod
    def refusal(self, text: str) -> None: ...

    @abstractmethod
    def call(self, id: str, name: str) -> None: ...

    @abstractmethod
    def arguments(self, text: str) -> None: ...

    @abstractmethod
    def end(self, ending: Ending) -> None:
        """Raises `ApiError` if what the model wrote cannot be given as an answer."""

    @abstractmethod
    def fail(self, error: ApiError) -> None:
        """Ends a stream, in place of `end`."""

    @abstractmethod
    def whole(self) -> bytes:
        """The answer's JSON, after `end`, for a client that asked for no stream."""

    def _emit(self, event: dict[str, Any]) -> None:
        if self.chat.get("stream"):
            self._events.append(
                b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
            )

    def take_events(self) -> bytes:
        """What the client's stream has gained since the last call."""
        events, self._events = self._events, []
        return b"".join(events)
