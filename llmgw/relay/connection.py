"""One HTTP/1.1 connection to an upstream, and the call that is under way on it."""

import asyncio
import ssl
from collections.abc import Callable
from typing import Protocol, cast

import httptools
import msgspec

from llmgw.relay.errors import Broken, UpstreamError
from llmgw.relay.turn import Inlet, Outlet

MAX_HEAD = 64 * 1024
JOINED = 64 * 1024
"""A body up to this size is copied behind its head, so that one write sends both."""


class Receiver(Protocol):
    """Takes an upstream's answer, in a callback: waking a task would double a chunk's cost."""

    def on_answer(self, call: "Call", data: bytes, ended: bool) -> None:
        """Once the head is in, for each read. The first `data` may be empty, and so may the last."""

    def on_failure(self, error: UpstreamError) -> None: ...


class Call(msgspec.Struct, eq=False):
    """A request and its answer. The receiver hears nothing after the end, a failure or `abort`."""

    receiver: Receiver | None
    connection: "Connection | None" = None
    resend: tuple[bytes, bytes] | None = None
    """The request, from its going out on a used connection until the first byte comes back."""
    dialing: asyncio.Task[None] | None = None
    paused: bool = False
    status: int = 0
    headers: dict[bytes, bytes] = {}
    """With names in lower case."""

    @property
    def ends_with_connection(self) -> bool:
        """Then only the body itself can show whether it was cut."""
        return b"content-length" not in self.headers and b"transfer-encoding" not in self.headers

    def pause(self, paused: bool) -> None:
        """While the answer is not read, the upstream's writes block, and no memory fills."""
        self.paused = paused
        if self.connection is not None:
            self.connection.pause(paused)

    def abort(self) -> None:
        """Closes the connection, which ends the upstream's work. After the answer's end it does nothing."""
        self.receiver = self.resend = None
        if self.dialing is not None:
            self.dialing.cancel()
        if self.connection is not None:
            self.connection.abort()

    def release(self) -> None:
        """For an answer that lacks only its framing's end, which is worth a wait: a handshake takes 5 ms."""
        self.receiver = None
        if self.connection is not None:
            self.pause(False)
            self.connection.loop.call_later(1, self.abort)

    def fail(self, error: UpstreamError) -> None:
        receiver, self.receiver = self.receiver, None
        if receiver is not None:
            receiver.on_failure(error)


class Connection(Inlet):
    """Writes one call at a time to an upstream, and parses the answer for the call's receiver."""

    wire: asyncio.Transport
    """The socket's own transport. It is the one to pause: uvloop's TLS layer, while paused, drops what it
    holds when the peer closes."""
    outlet: Outlet
    """What requests are written to. Its transport is `wire`, or TLS over it."""

    def __init__(
        self, on_idle: Callable[["Connection"], None], on_broken: Callable[[Call, Broken], None]
    ) -> None:
        super().__init__()
        self.context: ssl.SSLContext | None = None
        self.idle_since = 0.0
        self._closed = False
        self._on_idle = on_idle
        self._on_broken = on_broken
        self._pieces: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}
        # The parser calls these containers' own methods, which spares each chunk and each header a Python call.
        self.on_body, self.on_header = self._pieces.append, self._fields.__setitem__
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._call: Call | None = None
        self._bodiless = 0
        self._ended_at: int | None = None
        """How many pieces there were at the answer's end. Any later ones are not part of it."""
        self._paused = self._reusable = False

    @property
    def closed(self) -> bool:
        return self._closed or self.wire.is_closing() or self.outlet.transport.is_closing()

    def send(self, call: Call, head: bytes, body: bytes) -> None:
        self._call, call.connection = call, self
        self._ended_at = None
        self._bodiless = 0
        if len(body) < JOINED:
            self.outlet.write(head + body)
        else:
            self.outlet.transport.writelines((head, body))
        if call.paused:
            self.pause(True)

    def pause(self, paused: bool) -> None:
        if paused != self._paused and not self.closed:
            self._paused = paused
            if paused:
                self.wire.pause_reading()
            else:
                self.wire.resume_reading()

    def abort(self) -> None:
        self._fail("the request was given up")

    def _fail(self, why: str) -> None:
        call, self._call = self._call, None
        self._closed = True
        self.wire.abort()
        if call is not None:
            call.connection = None
            self._on_broken(call, Broken(why))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.wire = cast(asyncio.Transport, transport)
        self.outlet = Outlet(self.wire)

    def connection_lost(self, exc: Exception | None) -> None:
        self.take_unread()
        call = self._call
        # The parser refers back to this object, and the cycle would keep both until a collection.
        self._parser = None
        if exc is None and call is not None and call.status and call.ends_with_connection:
            self._reusable = False
            self._end(call, b"")
        else:
            self._fail(
                f"the connection broke ({exc})" if isinstance(exc, OSError) else "it closed the connection"
            )

    def on_data(self, data: bytes) -> None:
        call, pieces = self._call, self._pieces
        if call is None or self._parser is None:
            # Such as a 408 on an idle connection, which must not pass for the next request's answer.
            self.abort()
            return
        call.resend = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reusable = False
            if self._ended_at is None:
                self._fail("its answer is not HTTP/1.1")
                return
        if self._ended_at is not None:
            body = b"".join(pieces[: self._ended_at])
            pieces.clear()
            self._end(call, body)
            return
        if pieces:
            body = b"".join(pieces)
            pieces.clear()
            self._bodiless = 0
        else:
            body = b""
            self._bodiless += len(data)
            if self._bodiless > MAX_HEAD:
                self._fail("its answer's headers are too long")
        if call.status and call.receiver is not None:
            call.receiver.on_answer(call, body, False)

    def _end(self, call: Call, body: bytes) -> None:
        receiver = call.receiver
        self._call = call.connection = call.receiver = None
        # Unsent bytes mean that it answered before it had read the request, and would misread the next.
        if self._reusable and not (self.outlet.held or self.wire.get_write_buffer_size()):
            if self._paused:
                self.pause(False)
            self._on_idle(self)
        else:
            self.abort()
        if receiver is not None:
            self.turn.then(self, receiver.on_answer, call, body, True)

    def on_message_begin(self) -> None:
        self._reusable = False
        self._fields.clear()

    def on_headers_complete(self) -> None:
        if (call := self._call) is None or call.status or self._parser is None:
            return
        status = self._parser.get_status_code()
        if 200 <= status < 600:
            call.status, headers = status, call.headers
            for name, value in self._fields.items():
                headers[name.lower()] = value
        elif not 100 <= status < 200:
            self._fail(f"it answered with status {status}")

    def on_message_complete(self) -> None:
        call = self._call
        if call is not None and call.status and self._ended_at is None and self._parser is not None:
            self._reusable = self._parser.should_keep_alive()
            self._ended_at = len(self._pieces)
