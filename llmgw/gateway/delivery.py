"""Passes a backend's answer to the client, and counts it. `Dispatch` adds what happens when one fails."""

import time
from abc import ABC, abstractmethod

from llmgw.gateway.admission import Ticket
from llmgw.gateway.apis import Api, refuse
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.chunks import ChunkStream
from llmgw.gateway.estimate import estimated_prompt
from llmgw.gateway.limits import Limits
from llmgw.gateway.streams import Stream, reported
from llmgw.gateway.usage import WINDOW, Usage, usage_within
from llmgw.gateway.validity import Brackets, NoAnswer, check_start, read_answer
from llmgw.gateway.work import Work, fault
from llmgw.proto.traffic import Outcome
from llmgw.relay.connection import Call
from llmgw.relay.errors import ApiError, Broken, UpstreamError
from llmgw.relay.exchange import Exchange

HELD_WHOLE = 2**20
"""An answer up to this size is sent only once it is whole, so that a cut one can be asked for again."""

_JSON, _EVENTS = b"application/json", b"text/event-stream"
# The last keeps an nginx in front from collecting the events.
_STREAM_FIELDS = b"cache-control: no-cache\r\nx-accel-buffering: no\r\n"


class Delivery(Work, ABC):
    __slots__ = (
        "_api",
        "_backend",
        "_behind",
        "_body",
        "_brackets",
        "_call",
        "_due",
        "_flowing",
        "_heard",
        "_held",
        "_limits",
        "_passing",
        "_paused_at",
        "_reads",
        "_running",
        "_stream",
        "_ticket",
        "_usage",
    )
    _backend: Backend
    _brackets: Brackets

    def __init__(self, exchange: Exchange, limits: Limits, api: Api, body: Body, ticket: Ticket) -> None:
        self._exchange, self._task, exchange.job = exchange, None, self
        self._limits, self._api, self._body, self._ticket = limits, api, body, ticket
        self._call: Call | None = None
        self._stream: Stream | None = None
        """It outlives a backend once the client has had some of it."""
        self._usage: Usage | None = None
        self._paused_at = self._behind = 0.0
        """For how long the client has held its stream up, but for the present pause."""

    @abstractmethod
    def on_failure(self, error: UpstreamError) -> None: ...

    @abstractmethod
    def _on_refusal(self, call: Call, body: bytes) -> None:
        """The backend answered with a status of 300 or more."""

    @abstractmethod
    def _on_error_event(self, error: ApiError) -> None: ...

    @abstractmethod
    def _on_silence(self, why: str) -> None: ...

    def _on_first_token(self) -> None:
        self._flowing = True
        self._ticket.first_token()

    def _send(self, backend: Backend, content: bytes, running: bool) -> None:
        """`running`: whether `content` asks for usage in every chunk."""
        self._backend, self._running = backend, running
        self._held = bytearray()
        self._passing: Stream | None = None
        self._flowing = False
        self._reads = self._heard = 0
        self._due = time.monotonic() + self._limits.first_token
        self._call = backend.pool.send(b"POST", backend.base + self._api.path, content, self)
        if self._exchange.caller.blocked_since:
            self.on_blocked(True)

    def on_answer(self, call: Call, data: bytes, ended: bool) -> None:
        try:
            stream = self._passing
            if stream is None:
                if call.status >= 300 or not self._is_stream(call, data):
                    self._on_plain(call, data, ended)
                    return
                if not self._body.stream:
                    raise NoAnswer("it sent a stream, which was not asked for")
                stream = self._open_stream()
            self._on_events(call, stream, data, ended)
        except Broken as error:
            self.on_failure(error)
        except NoAnswer as error:
            if call.ends_with_connection and ended and (data or self._held):
                self.on_failure(Broken(f"it closed the connection, and {error}"))
            else:
                self._on_error_event(ApiError(502, "backend_failed", str(error)))
        except Exception as error:
            if self._exchange.finished:
                raise
            self.fail(fault(error))

    def _is_stream(self, call: Call, data: bytes) -> bool:
        if call.headers.get(b"content-type", b"")[:17].lower() == _EVENTS:
            return True
        if self._body.stream and not self._held and data.startswith((b"data:", b"event:", b":")):
            # Clients read events whatever their content type, so some servers never learnt to state it.
            call.headers[b"content-type"] = _EVENTS
            return True
        return False

    def _open_stream(self) -> Stream:
        if self._stream is None:
            self._stream = (self._api.stream or ChunkStream)(self._body)
        stream = self._passing = self._stream
        if isinstance(stream, ChunkStream):
            stream.running = self._running
        return stream

    def _on_events(self, call: Call, stream: Stream, data: bytes, ended: bool) -> None:
        exchange = self._exchange
        data = stream.feed(data)
        if ended and not stream.over and stream.error is None:
            data += stream.rest()
        if not self._flowing and stream.flowing:
            self._on_first_token()
        if stream.over:
            call.let_go()
            self._call = None
            self._close("failed" if stream.failed else "ok")
            if exchange.started:
                exchange.end(data)
            else:
                exchange.reply(call.status, self._fields(call) + _STREAM_FIELDS, data)
            return
        if exchange.started:
            exchange.write(data)
        elif data:
            # Not before the first event: until then, another backend can still take the request.
            exchange.start(call.status, self._fields(call) + _STREAM_FIELDS, data)
        if stream.error is not None:
            self._on_error_event(stream.error)
        elif ended:
            # An engine that is told to stop ends its body tidily in mid-answer.
            raise Broken("it ended the stream before the answer was finished")

    def _on_plain(self, call: Call, data: bytes, ended: bool) -> None:
        exchange, held = self._exchange, self._held
        if call.status >= 300:
            held += data
            if ended or len(held) > HELD_WHOLE:
                self._on_refusal(call, bytes(held))
            return
        if self._stream is not None:
            raise Broken("it answered with no stream")
        if data:
            self._reads += 1
            self._flowing = True
        if exchange.started:
            held += data
            del held[:-WINDOW]
            self._brackets.feed(data)
            if ended:
                if not self._brackets.closed:
                    raise NoAnswer("it sent JSON that is cut")
                self._usage = usage_within(bytes(held)) or self._usage
                self._close("ok")
                exchange.end(data)
            else:
                exchange.write(data)
        elif ended:
            whole = bytes(held + data) if held else data
            self._call = None
            answer = read_answer(whole, self._api.mark)
            if answer.is_error:
                self._on_error_event(reported(answer.error))
                return
            self._begin_plain()
            self._usage = answer.usage or usage_within(whole[-WINDOW:])
            self._close("ok")
            exchange.reply(call.status, self._fields(call), whole)
        else:
            held += data
            if len(held) > HELD_WHOLE:
                start = bytes(held)
                check_start(start)
                self._begin_plain()
                # The engine has done its work, however slowly the client takes the rest.
                self._ticket.give_back()
                self._brackets = Brackets()
                self._brackets.feed(start)
                self._usage = usage_within(start[:WINDOW])
                exchange.start(call.status, self._fields(call), start)
                del held[:-WINDOW]

    def _begin_plain(self) -> None:
        if self._body.stream and self._api.stream:
            # A client would find no event in it, and take that for an empty answer.
            raise NoAnswer("it answered with no stream")
        self._on_first_token()

    def _fields(self, call: Call) -> bytes:
        return b"content-type: %b\r\n%b" % (call.headers.get(b"content-type", _JSON), self._backend.field)

    def on_blocked(self, blocked: bool) -> None:
        now = time.monotonic()
        if self._paused_at:
            self._behind += now - self._paused_at
        self._paused_at = now if blocked else 0.0
        if self._call is not None:
            self._call.pause(blocked)

    def on_tick(self, now: float) -> None:
        call = self._call
        if call is None or not self._flowing:
            self._ticket.note_waiting(now)
        if call is None:
            return
        limits, stream = self._limits, self._passing
        if call.paused and self._body.stream:
            behind = self._behind + now - self._paused_at
            if behind > limits.stalled_in_the_way and self._ticket.others_wait(now):
                self._exchange.caller.reset()
                return
        heard = self._reads if stream is None else stream.heard
        # While the client is behind, the backend is not read, and its silence is not its fault.
        if call.paused or (self._flowing and heard != self._heard):
            self._due = now + (limits.idle if self._flowing else limits.first_token)
            self._heard = heard
        elif now > self._due and self._flowing:
            self._on_silence(f"it sent nothing for {limits.idle:g} s")
        elif now > self._due:
            self._on_silence(f"it sent no token within {limits.first_token:g} s")

    def on_left(self) -> None:
        self._close("aborted")

    def fail(self, error: ApiError) -> None:
        exchange, status = self._exchange, error.status
        refused = status < 500 and not exchange.started
        self._close(("limited" if status == 429 else "rejected") if refused else "failed")
        if not exchange.started:
            refuse(exchange, error)
        elif self._stream is not None:
            exchange.end(self._stream.error_event(error))
        else:
            exchange.break_off()

    def _hang_up(self) -> None:
        if self._call is not None:
            self._call.abort()
            self._call = None

    def _close(self, outcome: Outcome) -> None:
        """Before the answer's last bytes, so that a client's next request finds its slot free."""
        if self._task is not None:
            self._stop_waiting()
        # An engine that has been sent a prompt works on it, whether or not the client stays for a token.
        sent = False
        if self._call is not None:
            sent = self._call.dialing is None
            self._hang_up()
        counts = self._stream or self._usage
        prompt, completion = (counts.prompt, counts.completion) if counts else (0, 0)
        guessed = not prompt and bool(completion or outcome == "ok" or (sent and outcome == "aborted"))
        if guessed:
            prompt = estimated_prompt(self._body)
        self._ticket.close(outcome, prompt, completion, guessed)
