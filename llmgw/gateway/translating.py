"""Serves a request for Responses or Messages as a chat, so that it is routed, counted and continued as one."""

import msgspec

from llmgw.gateway import system_messages
from llmgw.gateway.apis import Api
from llmgw.gateway.attempt import Attempt, Owner
from llmgw.gateway.body import Body
from llmgw.gateway.estimate import estimated_prompt
from llmgw.gateway.failures import Failure
from llmgw.gateway.refusals import Overflow
from llmgw.gateway.table import Model
from llmgw.gateway.translation.base import Translation
from llmgw.gateway.translation.reader import Reader
from llmgw.proto.traffic import Outcome
from llmgw.relay.errors import ApiError


def as_chat(api: Api, body: Body, model: Model, headers: dict[bytes, bytes]) -> tuple[Translation, Body]:
    assert api.translation is not None
    body.refuse_if_too_complex()
    translation = api.translation(body.content, headers)
    # Its last event has the usage, whether or not the client asks for that.
    more = {"stream_options": {"include_usage": True}} if body.stream else {}
    if not model.route.endpoints:
        more |= translation.engine_fields
    return translation, system_messages.with_one_opening(Body(msgspec.json.encode(translation.chat | more)))


class Translating:
    """Stands between a request and its attempts, and turns what they report into the client's API."""

    def __init__(self, request: Owner, translation: Translation, chat: Body) -> None:
        self._request, self._chat = request, chat
        self._reader = Reader(translation)
        self.translation = translation
        self._large: dict[Attempt, list[bytes]] = {}
        """The pieces of an answer that is no stream. It can be translated only as a whole."""

    def on_part(self, attempt: Attempt, data: bytes) -> None:
        if (stream := attempt.stream) is None:
            self._large.setdefault(attempt, []).append(data)
            return
        try:
            events = self._reader.events(data, stream.prompt, stream.completion)
        except ApiError as error:
            self._request.fail(error)
        else:
            self._request.on_part(attempt, events)

    def on_end(self, attempt: Attempt, data: bytes, outcome: Outcome) -> None:
        counts = attempt.stream or attempt.usage
        prompt = (counts and counts.prompt) or estimated_prompt(self._chat)
        try:
            if attempt.stream is None:
                answer = self._reader.whole(b"".join([*self._large.pop(attempt, ()), data]), prompt)
            else:
                answer = self._reader.events(data, prompt, attempt.stream.completion)
        except ApiError as error:
            self._request.fail(error)
        else:
            self._request.on_end(attempt, answer, outcome)

    def must_stream(self, error: ApiError) -> bool:
        """Whether the client needs this refusal as a stream that fails."""
        return self.translation.streams_overflow and isinstance(error, Overflow)

    def error_event(self, error: ApiError) -> bytes:
        return self._reader.error_event(error)

    def on_first_token(self, attempt: Attempt) -> None:
        self._request.on_first_token(attempt)

    def on_refusal(self, attempt: Attempt, text: bytes) -> None:
        self._request.on_refusal(attempt, text)

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        self._large.clear()
        self._request.on_failure(attempt, failure)

    def fail(self, error: ApiError) -> None:
        self._request.fail(error)
