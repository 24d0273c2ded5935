"""The server's side of an HTTP/1.1 connection, with bounds on all that a caller can make it hold."""

import asyncio
import socket
import struct
import time
from contextlib import suppress
from typing import Protocol, cast

import httptools

from llmgw.relay.bounds import Bounds, Share
from llmgw.relay.errors import ApiError, too_large
from llmgw.relay.exchange import Exchange
from llmgw.relay.turn import Inlet, Outlet

HIGH_WATER = 64 * 1024
"""Unsent bytes at which a caller counts as behind, and bytes read of requests that are not yet wanted."""
MAX_PIPELINED = 32
SLOWEST_BODY = 1024
"""Bytes a second. Without it, a byte now and then would hold a connection and its buffer for ever."""


def _busy() -> ApiError:
    message = "this key's open requests hold too much memory; finish some, and send this one again"
    return ApiError(503, "gateway_busy", message, retry_after=2)


class Acceptor(Protocol):
    """The server that accepted a connection, as that connection uses it. `Server` explains it."""

    bounds: Bounds
    callers: set["Caller"]
    held: int
    stopping: bool
    unowned: Share

    def on_head(self, exchange: Exchange) -> None: ...
    def fail(self, exchange: Exchange, error: ApiError) -> None: ...


class Caller(Inlet):
    """Reads one connection's requests, and hands them to the server one at a time."""

    transport: asyncio.Transport
    outlet: Outlet

    def __init__(self, server: Acceptor) -> None:
        super().__init__()
        self.server = server
        self.blocked_since = 0.0
        """Zero while the caller keeps up."""
        self.last_key: tuple[object, str] | None = None
        """The headers that held the last request's key, and its digest, so that the server hashes it only once."""
        # The parser calls these containers' own methods, which spares each header a Python call.
        self._url = bytearray()
        self._fields: dict[bytes, bytes] = {}
        self.on_url, self.on_header = self._url.extend, self._fields.__setitem__
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._queue: list[Exchange] = []
        """The first is being answered."""
        self._arriving: Exchange | None = None
        self._began = self._heard = time.monotonic()
        self._bodiless = self._ahead = self._unsent = 0
        self.share = server.unowned
        self.advancing = self._closing = self._kept_alive = False

    @property
    def current(self) -> Exchange | None:
        return self._queue[0] if self._queue else None

    @property
    def has_unsent(self) -> bool:
        """Whether the kernel has yet to get something that was written."""
        return bool(self.outlet.held) or self.transport.get_write_buffer_size() > 0

    def abort(self) -> None:
        """Ends the connection at once. What the kernel does not take now is lost."""
        self.unread = b""
        self.outlet.flush()
        self.transport.abort()

    def reset(self) -> None:
        """Ends the connection with an error. An HTTP/1.0 caller would take a closing for its answer's end."""
        if (sock := self.transport.get_extra_info("socket")) is not None:
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.abort()

    def charge_to(self, share: Share) -> None:
        """What this connection holds counts as that owner's from now on."""
        held = self._unsent + sum(exchange.held for exchange in self._queue)
        self.share.held -= held
        self.share = share
        share.held += held

    def _hold(self, size: int) -> None:
        self.share.held += size
        self.server.held += size

    def advance(self) -> None:
        """Takes each request, in turn, as far as it can go."""
        if self.advancing:
            return
        self.advancing, queue, server = True, self._queue, self.server
        try:
            while queue and not (self.blocked_since and not queue[0].seen):
                exchange = queue[0]
                try:
                    if exchange.refusal is not None:
                        raise exchange.refusal
                    if not exchange.seen and exchange.method:
                        exchange.seen = True
                        server.on_head(exchange)
                    content = exchange.content
                    if content is not None and self.share.held + server.held > server.bounds.all_bodies:
                        raise _busy()
                    if exchange.whole and exchange.accepted and exchange.job and content is not None:
                        exchange.content = None
                        exchange.job.on_request(content if type(content) is bytes else bytes(content))
                except ApiError as error:
                    server.fail(exchange, error)
                if not exchange.finished:
                    break
        finally:
            self.advancing = False
        if self._ahead and (not queue or (len(queue) == 1 and queue[0].accepted)):
            self._read_on()

    def answered(self, exchange: Exchange) -> None:
        exchange.finished = True
        exchange.job = exchange.content = None
        if not self._queue:
            return
        self._hold(-self._queue.pop(0).held)
        self._began = self._heard = time.monotonic()
        self._kept_alive = exchange.keep_alive
        if not exchange.keep_alive:
            self._closing = True
            self._drop_queue()
            self._read_on()
            # To close on unread bytes would reset the connection, and the caller might never see its answer.
            if self._arriving is None or (exchange.refusal is not None and exchange.refusal.status == 408):
                self._close()
            elif self._parser is None and self.transport.can_write_eof():
                self.outlet.flush()
                self.transport.write_eof()
        elif self._queue:
            self.loop.call_soon(self.advance)
        elif self._ahead:
            self._read_on()

    def close_when_answered(self) -> None:
        self.take_unread()
        if self._queue:
            self._queue[0].keep_alive = False
        else:
            self._close()

    def tick(self, now: float) -> None:
        self.take_unread()
        bounds, first = self.server.bounds, self.current
        if self.blocked_since and now - self.blocked_since > bounds.stalled:
            self.reset()
        elif first is None:
            if now - self._began > (bounds.keep_alive if self._kept_alive else bounds.silence):
                self._close()
        elif first.whole:
            if first.job is not None:
                first.job.on_tick(now)
        elif now - min(self._heard, self._began + first.size / SLOWEST_BODY) > bounds.silence:
            self._refuse(ApiError(408, "request_timeout", "the rest of the request did not arrive in time"))
            self.advance()

    def _close(self) -> None:
        self.outlet.flush()
        # The transport first sends what it holds, which a caller that reads nothing would never let it.
        self.blocked_since = self.blocked_since or time.monotonic()
        self.transport.close()

    def _read_on(self) -> None:
        if self._ahead > HIGH_WATER and not self.transport.is_closing():
            self.transport.resume_reading()
        self._ahead = 0

    def _refuse(self, error: ApiError) -> None:
        """The request that is arriving, in its turn. Nothing after it can be understood."""
        self._parser = None
        if self._closing:
            self._close()
            return
        exchange = self._arriving or self._begin()
        exchange.target = exchange.target or bytes(self._url)
        exchange.refusal, exchange.keep_alive = exchange.refusal or error, False

    def _drop_queue(self) -> None:
        queue = self._queue.copy()
        self._queue.clear()
        for exchange in queue:
            self._hold(-exchange.held)
            job, exchange.job, exchange.content, exchange.finished = exchange.job, None, None, True
            if job is not None:
                job.on_left()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.outlet = Outlet(self.transport)
        self.transport.set_write_buffer_limits(HIGH_WATER)
        self.server.callers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.callers.discard(self)
        self._parser = self._arriving = None
        self._count_unsent(0)
        self._drop_queue()

    def eof_received(self) -> None:
        self.take_unread()
        if self._arriving is not None and self._arriving is self.current:
            self._refuse(ApiError(400, "invalid_http", "the request ended before it was whole"))
            self.advance()
        self.outlet.flush()
        # Now, since `connection_lost` waits until all that was written has been read.
        self._drop_queue()
        self.blocked_since = self.blocked_since or time.monotonic()

    def _count_unsent(self, size: int) -> None:
        """An answer that is left unread stays in memory after its request has ended."""
        self._hold(size - self._unsent)
        self._unsent = size

    def pause_writing(self) -> None:
        self._count_unsent(self.transport.get_write_buffer_size())
        self.blocked_since = time.monotonic()
        if self._queue and (job := self._queue[0].job) is not None:
            job.on_blocked(True)

    def resume_writing(self) -> None:
        if self.transport.is_closing():
            return
        self.blocked_since = 0.0
        self._count_unsent(0)
        if self._queue and (job := self._queue[0].job) is not None:
            job.on_blocked(False)
        self.advance()

    def on_data(self, data: bytes) -> None:
        if self._parser is None:
            return
        self._heard = time.monotonic()
        self._bodiless += len(data)
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(ApiError(400, "invalid_http", "the request is not valid HTTP/1.1"))
        if self._bodiless > self.server.bounds.head and self._parser is not None:
            self._refuse(self._head_too_large())
        self.turn.then(self, self._hand_on, len(data))

    def _hand_on(self, size: int) -> None:
        self.advance()
        if self._queue and not self._queue[-1].accepted:
            before, self._ahead = self._ahead, self._ahead + size
            if before <= HIGH_WATER < self._ahead and not self.transport.is_closing():
                self.transport.pause_reading()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 this way. The parser skips its body, so it is parsed again."""
        if (offer := self._arriving) is None or offer.finished or self._parser is None:
            raise httptools.HttpParserError
        fields = b"".join(b"%b: %b\r\n" % field for field in offer.headers.items() if field[0] != b"upgrade")
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self._parser.get_method(), offer.target, fields)
        self._queue.pop()
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(head + rest)

    def _head_too_large(self) -> ApiError:
        message = f"the request's headers are over the limit of {self.server.bounds.head >> 10} KiB"
        return ApiError(431, "headers_too_large", message)

    def _begin(self) -> Exchange:
        exchange = self._arriving = Exchange(self)
        self._queue.append(exchange)
        self._began = self._heard
        return exchange

    def on_message_begin(self) -> None:
        if len(self._queue) >= MAX_PIPELINED:
            # A client that pipelines must send again what a closed connection left unanswered.
            self._queue[-1].keep_alive = False
            raise httptools.HttpParserError
        if self._closing:
            raise httptools.HttpParserError
        self._url.clear()
        self._fields.clear()
        self._begin()

    def on_headers_complete(self) -> None:
        parser, exchange, bounds = self._parser, self._arriving, self.server.bounds
        if parser is None or exchange is None or exchange.finished:
            return
        exchange.target, headers = bytes(self._url), exchange.headers
        for name, value in self._fields.items():
            headers[name.lower()] = value
        if parser.should_upgrade():
            return
        exchange.method = parser.get_method()
        keep_alive = parser.should_keep_alive()
        exchange.keep_alive = keep_alive and not self.server.stopping
        # The parser is slow to give the version, and HTTP/1.0 keeps a connection only when it is asked to.
        unasked = keep_alive and b"connection" not in headers and b"proxy-connection" not in headers
        exchange.chunked = unasked or parser.get_http_version() != "1.0"
        exchange.held = bounds.each_request
        if self._bodiless > bounds.each_request:
            exchange.held += len(exchange.target) + sum(map(len, headers)) + sum(map(len, headers.values()))
        self._hold(exchange.held)
        if int(headers.get(b"content-length", 0)) > bounds.body:
            exchange.refusal = too_large(bounds.body)
        elif self._bodiless > bounds.head < sum(map(len, (exchange.target, *headers, *headers.values()))):
            exchange.refusal = self._head_too_large()
        self._bodiless = 0

    def on_body(self, body: bytes) -> None:
        self._bodiless = 0
        exchange = self._arriving
        if exchange is None or (content := exchange.content) is None:
            return
        size = len(body)
        exchange.size += size
        exchange.held += size
        self._hold(size)
        if not content:
            exchange.content = body
        elif isinstance(content, bytearray):
            content += body
        else:
            exchange.content = bytearray(content) + body
        if exchange.size > self.server.bounds.body:
            exchange.refusal, exchange.content = too_large(self.server.bounds.body), None

    def on_message_complete(self) -> None:
        if (exchange := self._arriving) is not None and exchange.method:
            exchange.whole, self._arriving, self._bodiless = True, None, 0
            if self._closing:
                self._close()
