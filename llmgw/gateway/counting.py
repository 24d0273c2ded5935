"""`/tokenize` and `/v1/messages/count_tokens`. Both are admitted as any request is, and generate nothing."""

import asyncio
from functools import partial
from typing import Any

import msgspec

from llmgw.gateway import failures, media, rewrites, system_messages, template_probe
from llmgw.gateway.apis import CHAT, COUNT_TOKENS, MESSAGES
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.dialects import Dialect
from llmgw.gateway.estimate import estimated_prompt
from llmgw.gateway.failures import Cause, Failure
from llmgw.gateway.request import Request
from llmgw.gateway.table import Model
from llmgw.gateway.translating import as_chat
from llmgw.gateway.usage import UNREADABLE, usage_within
from llmgw.relay.errors import JSON, ApiError, UpstreamError

_LONGEST_ANSWER = 64 * 2**20
_OF_THE_PROMPT = ("model", "messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort")


class _Refusal(Exception):
    """A backend's status of 300 or more."""

    def __init__(self, status: int, text: bytes, failure: Failure) -> None:
        self.status, self.text, self.failure = status, text, failure


class _Text(msgspec.Struct):
    """What `/tokenize` takes: vLLM's fields, and llama.cpp's `content`."""

    prompt: str | None = None
    content: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool = True


class Counting(Request):
    """Asks a backend how it cuts a prompt into tokens."""

    _computed = 0
    """The prompt's tokens, if the backend had to compute them in order to count them."""

    def _prepare(self, body: Body, model: Model) -> Body:
        if self._api is not COUNT_TOKENS or MESSAGES not in model.translates:
            return body
        self._api, (_, chat) = CHAT, as_chat(MESSAGES, body, model, self._exchange.headers)
        return chat

    def _ask(self, backend: Backend, body: Body | None = None, dialect: Dialect | None = None) -> None:
        self._move("backend asked")
        self.after(self._answer(backend), partial(self._on_answer, backend))

    def _on_answer(self, backend: Backend, answer: dict[str, Any] | Failure) -> None:
        if not isinstance(answer, Failure):
            self._settle("ok")
            self._exchange.reply(200, JSON + backend.header_line, msgspec.json.encode(answer))
            return
        self._computed = 0
        if answer.cause is Cause.BAD_REQUEST:
            self.fail(answer.error)
        else:
            self._try_another(backend, answer)

    def _used(self, *_: object) -> tuple[int, int, int, bool]:
        return self._computed, 0, 0, False

    async def _answer(self, backend: Backend) -> dict[str, Any] | Failure:
        try:
            async with asyncio.timeout(self._context.limits.first_token):
                body = await self._fitted(backend)
                try:
                    return await self._count(backend, body)
                except _Refusal as refusal:
                    rewritten = rewrites.after_refusal(CHAT, body, refusal.status, refusal.text)
                    if rewritten is None:
                        raise
                    return await self._count(backend, rewritten)
        except _Refusal as refusal:
            return refusal.failure
        except UpstreamError as error:
            return failures.of_connection(backend, error)
        except TimeoutError:
            return failures.silent(backend, "it did not count in time")
        except (LookupError, TypeError, *UNREADABLE):
            return failures.of_error(
                backend, ApiError(502, "backend_failed", "it sent JSON that is no count")
            )

    async def _fitted(self, backend: Backend) -> Body:
        """As the same chat would be sent."""
        if self._api is COUNT_TOKENS or not self._body.asked.messages:
            return self._body
        body = system_messages.with_one_opening(self._body)
        if not system_messages.may_have_a_late_one(body.content):
            return body
        return await template_probe.fitted(backend, self._model, body, self._context.limits.connect)

    async def _count(self, backend: Backend, body: Body) -> dict[str, Any]:
        if self._api is COUNT_TOKENS:
            answer = await self._post(backend, backend.base + COUNT_TOKENS.path, body.fields())
            return {"input_tokens": msgspec.json.decode(answer)["input_tokens"]}
        if self._api is CHAT:
            return {"input_tokens": await self._count_chat(backend, body)}
        tokens = await self._tokenize(backend, body)
        return {"count": len(tokens), "max_model_len": backend.context, "tokens": tokens}

    async def _count_chat(self, backend: Backend, chat: Body) -> int:
        dialect = self._context.table.dialect(backend.engine)
        if dialect.fetches_media and (refusal := media.refusal(chat)):
            raise refusal
        # Only the engine's own run over an image tells how many tokens that takes.
        if dialect.tokenizes_chats and not media.holds_any(chat):
            try:
                return len(await self._tokenize(backend, chat))
            except _Refusal as refusal:
                # A runner of release 0.1.0 does not relay the route.
                if refusal.status != 404:
                    raise
        fields = {name: value for name, value in chat.fields().items() if name in _OF_THE_PROMPT}
        # Until the backend tells, since it works on the prompt whether or not the client stays.
        self._computed = estimated_prompt(chat)
        answer = await self._post(backend, backend.base + CHAT.path, fields | {"max_tokens": 1})
        if (usage := usage_within(answer)) is None or not usage.prompt:
            raise ApiError(400, "model_not_supported", f"the server behind {self._model!r} counts no tokens")
        self._computed = usage.prompt - usage.cached
        return usage.prompt

    async def _tokenize(self, backend: Backend, body: Body) -> list[int]:
        try:
            asked = msgspec.json.decode(body.content, type=_Text)
        except msgspec.ValidationError as error:
            raise ApiError(400, "invalid_request", f"a field has the wrong type: {error}") from None
        text = asked.content if asked.prompt is None else asked.prompt
        if (text is None) == (asked.messages is None):
            raise ApiError(400, "invalid_request", "give either `prompt` or `messages`", param="prompt")
        dialect, root = self._context.table.dialect(backend.engine), backend.base.removesuffix(b"/v1")
        if text is None:
            if refusal := media.refusal(body):
                raise refusal
            fields: dict[str, Any] = body.fields()
            if dialect.tokenizes_chats == "rendered":
                text = msgspec.json.decode(await self._post(backend, root + b"/apply-template", fields))[
                    "prompt"
                ]
        if text is not None:
            # Each engine reads its own names. A server that has both would refuse neither.
            special = asked.add_special_tokens
            fields = {"prompt": text, "add_special_tokens": special, "content": text, "add_special": special}
        answer = await self._post(backend, root + b"/tokenize", fields)
        tokens: list[int] = msgspec.json.decode(answer)["tokens"]
        return tokens

    async def _post(self, backend: Backend, path: bytes, fields: dict[str, Any]) -> bytes:
        content = msgspec.json.encode(fields | {"model": backend.model or self._model})
        with await backend.pool.request(b"POST", path, content) as response:
            answer = await response.read_up_to(_LONGEST_ANSWER)
        if response.status >= 300:
            raise _Refusal(response.status, answer, failures.of_status(backend, response.call, answer))
        return answer
