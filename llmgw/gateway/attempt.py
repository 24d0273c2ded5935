"""One backend's answer to a request."""

import time
from typing import Protocol

from llmgw.gateway import failures
from llmgw.gateway.apis import Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.chunks import ChunkStream
from llmgw.gateway.estimate import estimated_prompt
from llmgw.gateway.failures import Failure
from llmgw.gateway.job import internal_error
from llmgw.gateway.limits import Limits
from llmgw.gateway.streams import Stream, reported
from llmgw.gateway.usage import WINDOW, Usage, usage_within
from llmgw.gateway.validity import Brackets, NoAnswer, check_start, read_answer
from llmgw.proto.traffic import Outcome
from llmgw.relay.connection import Call
from llmgw.relay.errors import JSON, ApiError, Broken, UpstreamError

HELD_WHOLE = 2**20
"""An answer up to this size is sent only once it is whole, so that a cut one can be asked for again."""

_JSON, _EVENTS = b"application/json", b"text/event-stream"
# The last keeps an nginx in front from collecting the events.
_STREAM_HEADERS = b"cache-control: no-cache\r\nx-accel-buffering: no\r\n"


class Owner(Protocol):
    """The request that an attempt reports to. Each of the last four is the attempt's last word."""

    def on_first_token(self, attempt: "Attempt") -> None: ...

    def on_part(self, attempt: "Attempt", data: bytes) -> None:
        """Whole events, or a piece of a large answer, for the client."""

    def on_end(self, attempt: "Attempt", data: bytes, outcome: Outcome) -> None:
        """The rest of the answer, or all of it."""

    def on_refusal(self, attempt: "Attempt", text: bytes) -> None:
        """The backend answered with a status of 300 or more."""

    def on_failure(self, attempt: "Attempt", failure: Failure) -> None: ...

    def fail(self, error: ApiError) -> None:
        """The fault is the gateway's own."""


class Attempt:
    """Sends a request to one backend, reads and checks what comes back, and tells its owner. It decides nothing."""

    __slots__ = (
        "_api",
        "_body",
        "_brackets",
        "_deadline",
        "_held",
        "_limits",
        "_owner",
        "_progress",
        "_reading",
        "_reads",
        "_usage_per_chunk",
        "backend",
        "call",
        "flowing",
        "stream",
        "usage",
    )

    def __init__(
        self,
        owner: Owner,
        limits: Limits,
        api: Api,
        body: Body,
        backend: Backend,
        content: bytes,
        usage_per_chunk: bool,
        stream: Stream | None,
    ) -> None:
        """`body` is what the client sent, and `content` what the backend gets. `stream` is one to continue."""
        self._owner, self._limits, self._api, self._body = owner, limits, api, body
        self._usage_per_chunk = usage_per_chunk
        self.backend = backend
        self.stream = stream
        self.usage: Usage | None = None
        """Of an answer that is no stream."""
        self.flowing = False
        """Whether the backend has given a token, or a byte of an answer that is no stream."""
        self._reading: Stream | None = None
        """`stream`, once this backend's answer has proved to be one."""
        self._held = bytearray()
        self._brackets: Brackets | None = None
        """Set once the answer has proved too large to hold."""
        self._reads = self._progress = 0
        self._deadline = time.monotonic() + limits.first_token
        self.call = backend.pool.send(b"POST", backend.base + api.path, content, self)

    @property
    def under_way(self) -> bool:
        """Whether the backend has the request, and its answer has not ended."""
        return self.call.receiver is not None and self.call.dialing is None

    def close(self) -> None:
        """Ends the backend's work, if there is any left."""
        if self.call.receiver is not None:
            self.call.abort()

    def used(self, outcome: Outcome) -> tuple[int, int, int, bool]:
        """The prompt's, the answer's and the cached tokens, and whether the first is an estimate."""
        prompt = completion = cached = 0
        if self.stream is not None:
            self.stream.catch_up()
        if counts := self.stream or self.usage:
            prompt, completion, cached = counts.prompt, counts.completion, counts.cached
        # An engine that has been sent a prompt works on it, whether or not the client stays for a token.
        if not prompt and (completion or outcome == "ok" or (outcome == "aborted" and self.under_way)):
            return estimated_prompt(self._body), completion, 0, True
        return prompt, completion, cached, False

    def header_lines(self) -> bytes:
        """For the client's answer."""
        content_type = self.call.headers.get(b"content-type", _JSON)
        lines = JSON if content_type == _JSON else b"content-type: %b\r\n" % content_type
        lines += self.backend.header_line
        return lines if self.stream is None else lines + _STREAM_HEADERS

    def check_silence(self, now: float) -> None:
        """Call it about once a second."""
        limits = self._limits
        progress = self._reads if self._reading is None else self._reading.event_count
        # While the client is behind, the backend is not read, and its silence is not its fault.
        if self.call.paused or (self.flowing and progress != self._progress):
            self._deadline = now + (limits.idle if self.flowing else limits.first_token)
            self._progress = progress
        elif now > self._deadline:
            if self.flowing:
                why = f"it sent nothing for {limits.idle:g} s"
            else:
                why = f"it sent no token within {limits.first_token:g} s"
            self._owner.on_failure(self, failures.silent(self.backend, why))

    def on_failure(self, error: UpstreamError) -> None:
        self._owner.on_failure(self, failures.of_connection(self.backend, error))

    def on_answer(self, call: Call, data: bytes, ended: bool) -> None:
        try:
            if (stream := self._reading) is not None:
                if not ended and (passed := stream.pass_on(data)):
                    self._owner.on_part(self, passed)
                else:
                    self._read_events(stream, data, ended)
            elif call.status >= 300:
                self._read_refusal(data, ended)
            elif self._is_stream(data):
                self._read_events(self._open_stream(), data, ended)
            else:
                self._read_json(data, ended)
        except Broken as error:
            self.on_failure(error)
        except NoAnswer as error:
            if call.ends_with_connection and ended and (data or self._held):
                self.on_failure(Broken(f"it closed the connection, and {error}"))
            else:
                self._on_error(ApiError(502, "backend_failed", str(error)))
        except Exception as error:  # noqa: BLE001
            self._owner.fail(internal_error(error))

    def _on_error(self, error: ApiError) -> None:
        self._owner.on_failure(self, failures.of_error(self.backend, error))

    def _on_first_token(self) -> None:
        self.flowing = True
        self._owner.on_first_token(self)

    def _read_refusal(self, data: bytes, ended: bool) -> None:
        self._held += data
        if ended or len(self._held) > HELD_WHOLE:
            self._owner.on_refusal(self, bytes(self._held))

    def _is_stream(self, data: bytes) -> bool:
        headers = self.call.headers
        content_type = headers.get(b"content-type", _JSON)
        if content_type != _JSON and content_type[:17].lower() == _EVENTS:
            return True
        if self._body.stream and not self._held and data.startswith((b"data:", b"event:", b":")):
            # Clients read events whatever their content type, so some servers never learnt to state it.
            headers[b"content-type"] = _EVENTS
            return True
        return False

    def _open_stream(self) -> Stream:
        if not self._body.stream:
            raise NoAnswer("it sent a stream, which was not asked for")
        stream = self.stream or (self._api.stream or ChunkStream)(self._body)
        if isinstance(stream, ChunkStream):
            stream.usage_per_chunk = self._usage_per_chunk
        self.stream = self._reading = stream
        return stream

    def _read_events(self, stream: Stream, data: bytes, ended: bool) -> None:
        data = stream.feed(data)
        if ended and stream.outcome is None and stream.error is None:
            data += stream.rest()
        if not self.flowing and stream.flowing:
            self._on_first_token()
        if stream.outcome is not None:
            self.call.release()
            self._owner.on_end(self, data, stream.outcome)
            return
        if data:
            self._owner.on_part(self, data)
        if stream.error is not None:
            self._on_error(stream.error)
        elif ended:
            # An engine that is told to stop ends its body tidily in mid-answer.
            raise Broken("it ended the stream before the answer was finished")

    def _read_json(self, data: bytes, ended: bool) -> None:
        if self.stream is not None:
            raise Broken("it answered with no stream")
        if data:
            self._reads += 1
            self.flowing = True
        if self._brackets is not None:
            self._read_large(self._brackets, data, ended)
        elif ended:
            self._read_whole(bytes(self._held + data) if self._held else data)
        else:
            self._held += data
            if len(self._held) > HELD_WHOLE:
                self._begin_large(bytes(self._held))

    def _read_whole(self, whole: bytes) -> None:
        answer = read_answer(whole, self._api.answer_holds)
        if answer.is_error:
            self._on_error(reported(answer.error))
            return
        self._accept_json()
        self.usage = answer.usage or usage_within(whole[-WINDOW:])
        self._owner.on_end(self, whole, "ok")

    def _begin_large(self, start: bytes) -> None:
        check_start(start)
        self._accept_json()
        self._brackets = Brackets()
        self._brackets.feed(start)
        self.usage = usage_within(start[:WINDOW])
        del self._held[:-WINDOW]
        self._owner.on_part(self, start)

    def _read_large(self, brackets: Brackets, data: bytes, ended: bool) -> None:
        self._held += data
        del self._held[:-WINDOW]
        brackets.feed(data)
        if not ended:
            self._owner.on_part(self, data)
        elif brackets.closed:
            self.usage = usage_within(bytes(self._held)) or self.usage
            self._owner.on_end(self, data, "ok")
        else:
            raise NoAnswer("it sent JSON that is cut")

    def _accept_json(self) -> None:
        if self._body.stream and self._api.stream:
            # A client would find no event in it, and take that for an empty answer.
            raise NoAnswer("it answered with no stream")
        self._on_first_token()
