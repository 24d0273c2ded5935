"""What another replica is asked, so that it goes on where a cut stream stopped."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from llmgw.gateway.apis import CHAT, Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.chunks import ChunkStream
from llmgw.gateway.dialects import Dialect
from llmgw.gateway.estimate import estimated_prompt
from llmgw.gateway.usage import UNREADABLE
from llmgw.relay.errors import ApiError, UpstreamError

_UNREADABLE_VALUE = object()
_MAXIMA = ("max_completion_tokens", "max_tokens", "n_predict")
_STRUCTURED = (
    *("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


class Continuation:
    """Finishes a cut stream, or says why another backend cannot, or writes the request that lets it go on."""

    def __init__(self, api: Api, body: Body, stream: ChunkStream) -> None:
        self._chat = api is CHAT
        self._body, self._stream = body, stream
        stream.catch_up()
        self._fields = body.fields()

    def _get(self, name: str) -> Any:
        """A value that cannot be read counts as one that is set."""
        try:
            return msgspec.json.decode(self._fields[name]) if name in self._fields else None
        except UNREADABLE:
            return _UNREADABLE_VALUE

    @property
    def _choices(self) -> float:
        each = self._get("n") or self._get("n_cmpl") or 1
        if not isinstance(each, int):
            return float("inf")
        prompt = None if self._chat else self._get("prompt")
        # A list of numbers is the tokens of one prompt.
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            return each * len(prompt)
        return each

    def _maxima(self, dialect: Dialect) -> dict[str, int]:
        given = {name: most for name in _MAXIMA if isinstance(most := self._get(name), int) and most > 0}
        if dialect.completion_tokens and not self._chat and "max_tokens" not in self._fields:
            given["max_tokens"] = dialect.completion_tokens
        return given

    def ending(self, dialect: Dialect) -> bytes | None:
        """The stream's last events, if no token of the answer is missing."""
        stream, last = self._stream, None
        if stream.finishes < self._choices:
            maxima = self._maxima(dialect).values()
            # Engines differ in which of two limits wins, so both must have been reached.
            if self._choices > 1 or not maxima or stream.completion < max(maxima):
                return None
            nothing: dict[str, Any] = {"delta": {}} if self._chat else {"text": ""}
            last = {"index": 0, "finish_reason": "length", **nothing}
        stream.prompt = stream.prompt or estimated_prompt(self._body)
        return stream.ending(last)

    @property
    def _from_the_start(self) -> bool:
        """Whether the client has had no token, so that any backend can simply be asked the same."""
        return not self._stream.completion and not self._stream.finishes

    def obstacle(self) -> str:
        """Why it would be unsafe to go on. Empty if it is safe."""
        get = self._get
        if self._from_the_start:
            return ""
        if self._stream.unsafe:
            return self._stream.unsafe
        if self._stream.text is None:
            return "it holds a chunk that is not plain text"
        if self._choices > 1 or get("best_of") not in (None, 1) or get("use_beam_search"):
            return "it has several choices"
        if get("response_format") not in (None, {}, {"type": "text"}) or any(map(get, _STRUCTURED)):
            return "its output is structured"
        if any(get(name) not in (None, "auto", "none") for name in ("tool_choice", "function_call")):
            return "it must call a tool"
        if get("echo") or get("suffix") or (get("add_generation_prompt") is False and not self._prefilled()):
            return "its prompt does not simply lead up to its text"
        if self._chat:
            last = self._last_message()
            plain = last.get("role") != "assistant" or (
                isinstance(last.get("content"), str) and not last.get("tool_calls")
            )
            return "" if last and plain else "its last message is not plain text"
        return "" if self._prompt() is not None else "its prompt is not text"

    def _prompt(self) -> str | None:
        prompt = self._get("prompt")
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        return prompt if isinstance(prompt, str) else None

    def _messages(self) -> list[msgspec.Raw]:
        return msgspec.json.decode(self._fields.get("messages", b"[]"), type=list[msgspec.Raw])

    def _last_message(self) -> dict[str, Any]:
        with suppress(IndexError, *UNREADABLE):
            return msgspec.json.decode(self._messages()[-1], type=dict[str, Any])
        return {}

    def _prefilled(self) -> bool:
        return self._get("continue_final_message") is True

    def suits(self, dialect: Dialect) -> bool:
        """Any engine completes a longer prompt. One that we do not know would begin a chat's answer again."""
        return self._from_the_start or not self._chat or dialect.continues_with is not None

    def resume(self, dialect: Dialect) -> Body:
        """Prepares the stream for another backend's chunks, and returns what that backend is asked."""
        body, overlap = self._request(dialect)
        self._stream.resume(overlap)
        return body

    def _request(self, dialect: Dialect) -> tuple[Body, str]:
        """The request, and the end of the text that it leaves out, which the engine may therefore repeat."""
        if self._from_the_start:
            return self._body, ""
        text, made, overlap = self._stream.text or "", self._stream.completion, ""
        fields: dict[str, Any] = dict(self._fields)
        fields |= {name: max(most - made, 1) for name, most in self._maxima(dialect).items()}
        if isinstance(least := self._get("min_tokens"), int):
            fields["min_tokens"] = max(least - made, 0)
        if self._chat:
            messages, last = self._messages(), self._last_message()
            # An engine that needs no field to go on from the assistant's message was already doing so.
            if last.get("role") == "assistant" and (not dialect.continues_with or self._prefilled()):
                messages.pop()
            else:
                last = {"role": "assistant", "content": ""}
            if dialect.trims_prefill:
                text, overlap = text.rstrip(), text[len(text.rstrip()) :]
            fields["messages"] = [*messages, last | {"content": last["content"] + text}]
            fields |= dialect.continues_with or {}
        else:
            fields["prompt"] = f"{self._prompt()}{text}"
        return Body(msgspec.json.encode(fields)), overlap


def cannot_continue(cut: ApiError, why: str) -> ApiError:
    return ApiError(cut.status, cut.code, f"{cut}; the answer cannot be continued: {why}")


async def engine_of(backend: Backend, timeout: float) -> str:
    """An engine gives its own name as the owner of its models, which tells an endpoint's."""
    if backend.is_replica:
        return backend.engine
    with suppress(UpstreamError, TimeoutError, LookupError, TypeError, *UNREADABLE):
        async with asyncio.timeout(timeout):
            with await backend.pool.request(b"GET", backend.base + b"/models") as response:
                owner = msgspec.json.decode(await response.read_up_to(2**20))["data"][0]["owned_by"]
        return str(owner)
    return ""
