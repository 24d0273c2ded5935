"""A pooled HTTP/1.1 client for one upstream. It dials directly, whatever the proxy variables say."""

import asyncio
import socket
import ssl
import struct
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from llmgw.proto.address import Address
from llmgw.relay.connection import Call, Connection, Receiver
from llmgw.relay.errors import Broken, Unreachable
from llmgw.relay.response import Response
from llmgw.relay.sockets import notice_dead_peer
from llmgw.relay.turn import Outlet

UNACKNOWLEDGED_MS = 25_000
_JSON_HEAD = b"%b %b HTTP/1.1\r\n%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n"


@dataclass(frozen=True)
class Tls:
    """How a pool secures its connections."""

    context: Callable[[], ssl.SSLContext]
    """Asked for each request. Connections made with an earlier context are not used again."""
    name: str
    """What the upstream's certificate must be for."""
    handshakes: int = 8
    """At a time. More would share the CPU, and on a busy machine all run out of time together."""


class Pool:
    """Sends requests to one upstream, over connections that it keeps for the next."""

    def __init__(
        self,
        target: Address | str,
        *,
        tls: Tls | None = None,
        headers: Mapping[str, str] | None = None,
        connect_timeout: float = 5.0,
        keep_idle: float = 60.0,
        owner: int | None = None,
    ) -> None:
        """`target` is an address, or the path of a unix socket. `headers` go with every request.

        `owner` is the uid that must be listening on the socket.
        """
        self._owner = owner
        self._target = target
        self._tls = tls
        self._connect_timeout = connect_timeout
        self._keep_idle = keep_idle
        self._idle: deque[Connection] = deque()
        self._sweep: asyncio.TimerHandle | None = None
        self._closed = False
        self._handshakes = asyncio.Semaphore(tls.handshakes if tls else 1)
        self._refusal: Unreachable | None = None
        """Why a handshake failed, if none has succeeded since it began."""
        self._made = 0
        fields = {"host": str(target) if isinstance(target, Address) else "localhost", **(headers or {})}
        for name, value in fields.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the {name} header may hold only printable ASCII")
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fields.items()).encode()

    def send(self, method: bytes, path: bytes, body: bytes, receiver: Receiver) -> Call:
        """The receiver hears of the answer, or of `Unreachable` or `Broken`, after this returns. A body is JSON."""
        if body:
            head = _JSON_HEAD % (method, path, self._headers, len(body))
        else:
            head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method, path, self._headers)
        call = Call(receiver)
        if (connection := self._reuse()) is None:
            call.dialing = asyncio.create_task(self._send_anew(call, head, body))
        else:
            call.resend = (head, body)
            connection.send(call, head, body)
        return call

    async def request(self, method: bytes, path: bytes, body: bytes = b"") -> Response:
        """Returns once the answer's head is in. Raises `Unreachable` or `Broken`."""
        response = Response()
        response.call = self.send(method, path, body, response)
        try:
            await response.wait_for_head()
        except BaseException:
            response.close()
            raise
        return response

    async def _send_anew(self, call: Call, head: bytes, body: bytes, first: Broken | None = None) -> None:
        try:
            if self._tls:
                connection = await self._connect_in_turn(self._tls, may_reuse=first is None)
            else:
                connection = await self._connect(None)
        except Unreachable as error:
            call.dialing = None
            # After a first try it died, perhaps of this request, which must not be passed round as never sent.
            call.fail(first or error)
        else:
            call.dialing = None
            if connection.idle_since:
                call.resend = (head, body)
            connection.send(call, head, body)

    async def _connect_in_turn(self, tls: Tls, may_reuse: bool) -> Connection:
        before, waits = self._refusal, self._handshakes.locked()
        async with self._handshakes:
            # Or a dead upstream would hold those that wait for one timeout after another.
            if waits and self._refusal is not None and self._refusal is not before:
                raise Unreachable(str(self._refusal))
            if waits and may_reuse and (idle := self._reuse()):
                return idle
            made = self._made
            try:
                connection = await self._connect(tls.context())
            except Unreachable as error:
                if self._made == made:
                    self._refusal = error
                raise
            self._made += 1
            self._refusal = None
            return connection

    def _broken(self, call: Call, error: Broken) -> None:
        request, call.resend = call.resend, None
        if request is None:
            call.fail(error)
        else:
            # An upstream may close an idle connection at any moment. llama.cpp does so after every stream,
            # although it has promised to keep it.
            call.dialing = asyncio.create_task(self._send_anew(call, *request, error))

    def close(self) -> None:
        """Answers that are under way run to their end."""
        self._closed = True
        if self._sweep is not None:
            self._sweep.cancel()
        while self._idle:
            self._idle.pop().abort()

    def _reuse(self) -> Connection | None:
        context = self._tls.context() if self._tls else None
        while self._idle:
            connection = self._idle.pop()
            # What arrived while it was idle, such as a 408, must not pass for the next answer.
            if not (connection.closed or connection.unread) and connection.context is context:
                return connection
            connection.abort()
        return None

    def _keep(self, connection: Connection) -> None:
        if self._closed:
            connection.abort()
            return
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if self._sweep is None:
            self._sweep = connection.loop.call_later(self._keep_idle, self._close_unused)

    def _close_unused(self) -> None:
        loop = asyncio.get_running_loop()
        self._sweep = None
        while self._idle:
            left = self._idle[0].idle_since + self._keep_idle - time.monotonic()
            if left > 0:
                self._sweep = loop.call_later(max(left, 0.01), self._close_unused)
                return
            self._idle.popleft().abort()

    async def _connect(self, context: ssl.SSLContext | None) -> Connection:
        try:
            async with asyncio.timeout(self._connect_timeout):
                connection = await self._dial()
                if self._tls and context:
                    await _secure(connection, context, self._tls.name)
            if connection.closed:
                raise ConnectionResetError
        except TimeoutError:
            raise Unreachable(f"no connection within {self._connect_timeout:g} s") from None
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(f"its certificate is not trusted ({error.verify_message})") from None
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Unreachable(f"cannot connect ({cause})") from None
        return connection

    def _new(self) -> Connection:
        return Connection(self._keep, self._broken)

    async def _dial(self) -> Connection:
        loop = asyncio.get_running_loop()
        if isinstance(self._target, str):
            wire, connection = await loop.create_unix_connection(self._new, self._target)
            # Whoever owns the folder can leave a link there to a socket that only this process may use.
            if self._owner is not None and (wire.is_closing() or _listener_of(wire) != self._owner):
                connection.abort()
                raise PermissionError(0, "the socket is not its user's")
            return connection
        wire, connection = await loop.create_connection(self._new, *self._target)
        if wire.is_closing():
            raise ConnectionResetError
        sock = wire.get_extra_info("socket")
        notice_dead_peer(sock)
        # Keep-alive probes rest while data is unacknowledged, and the kernel would resend it for 15 minutes.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_MS)
        return connection


def _listener_of(wire: asyncio.BaseTransport) -> int:
    credentials = wire.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


async def _secure(connection: Connection, context: ssl.SSLContext, name: str) -> None:
    try:
        transport = await connection.loop.start_tls(
            connection.wire, connection, context, server_hostname=name
        )
        if transport is None:
            raise ConnectionResetError
    except BaseException:
        connection.abort()
        raise
    connection.outlet, connection.context = Outlet(transport), context
