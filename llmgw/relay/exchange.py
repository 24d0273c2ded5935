"""One request to a server of ours, and its answer."""

from http import HTTPStatus
from typing import Protocol

import msgspec

from llmgw.relay.bounds import Share
from llmgw.relay.errors import ApiError
from llmgw.relay.turn import Outlet, Turn

_REASONS = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {code: b"HTTP/1.1 %d %b\r\n" % (code, _REASONS.get(code, b"")) for code in range(200, 600)}


class Job(Protocol):
    """Answers one exchange. It hears nothing once the answer has ended."""

    def on_request(self, body: bytes) -> None:
        """The whole body is in. It may raise `ApiError`."""

    def on_left(self) -> None:
        """Nobody is left to answer."""

    def on_blocked(self, blocked: bool) -> None:
        """The caller has fallen behind, or has caught up."""

    def on_tick(self, now: float) -> None:
        """About once a second, which spares each request a timer."""

    def fail(self, error: ApiError) -> None:
        """Ends the work, and the answer with this error."""


class Downstream(Protocol):
    """The connection that an exchange arrived on, as the exchange and its job use it. `Caller` explains it."""

    advancing: bool
    blocked_since: float
    last_key: tuple[object, str] | None
    outlet: Outlet
    share: Share
    turn: Turn

    def advance(self) -> None: ...
    def answered(self, exchange: "Exchange") -> None: ...
    def charge_to(self, share: Share) -> None: ...
    def reset(self) -> None: ...


class Exchange(msgspec.Struct, eq=False):
    """Holds one request as it arrives, and writes its answer. `fields` are header lines, each with its line end."""

    caller: Downstream
    method: bytes = b""
    """Empty until the head is in."""
    target: bytes = b""
    headers: dict[bytes, bytes] = {}
    keep_alive: bool = False
    chunked: bool = False
    id: bytes = b""
    """Its server's name for it, if that gives one."""
    extra_fields: bytes = b""
    """Fields that go with any answer."""
    content: bytes | bytearray | None = b""
    """None once it has been handed on, or is not wanted."""
    size: int = 0
    """Of its body."""
    held: int = 0
    """What it counts for in its owner's share."""
    job: Job | None = None
    refusal: ApiError | None = None
    seen: bool = False
    accepted: bool = False
    whole: bool = False
    started: bool = False
    finished: bool = False

    @property
    def path(self) -> bytes:
        """Its target, without the query."""
        return self.target.partition(b"?")[0]

    def accept(self) -> None:
        """Asks for the body, which goes to `job`. Until then little of it is read."""
        self.accepted = True
        if not self.whole and self.chunked and self.headers.get(b"expect", b"").lower() == b"100-continue":
            self.caller.outlet.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not self.caller.advancing:
            self.caller.advance()

    def reply(self, status: int, fields: bytes, body: bytes) -> None:
        # The rest of an unfinished request may never come, and the next one would be taken for it.
        if not self.whole:
            self.keep_alive = False
        if status != 204:
            fields = b"%bcontent-length: %d\r\n" % (fields, len(body))
        self._send(status, fields, b"" if self.method == b"HEAD" else body)
        self.caller.answered(self)

    def start(self, status: int, fields: bytes, data: bytes) -> None:
        if self.chunked:
            fields += b"transfer-encoding: chunked\r\n"
            if data:
                data = b"%x\r\n%b\r\n" % (len(data), data)
        else:
            # An HTTP/1.0 client, such as nginx by default, knows no chunks. The closing ends its answer.
            self.keep_alive = False
        self._send(status, fields, data)

    def write(self, data: bytes) -> None:
        if data:
            self.caller.outlet.write(b"%x\r\n%b\r\n" % (len(data), data) if self.chunked else data)

    def end(self, data: bytes = b"") -> None:
        if self.chunked:
            data = b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if data else b"0\r\n\r\n"
        self.caller.outlet.write(data)
        self.caller.answered(self)

    def break_off(self) -> None:
        """Closes after what has been written. The missing end tells the caller that the answer is cut."""
        self.keep_alive = False
        if not self.chunked:
            self.caller.reset()
        self.caller.answered(self)

    def _send(self, status: int, fields: bytes, data: bytes) -> None:
        self.started = True
        if not self.keep_alive:
            fields += b"connection: close\r\n"
        elif not self.chunked:
            fields += b"connection: keep-alive\r\n"
        self.caller.outlet.write(b"".join((_STATUS_LINES[status], self.extra_fields, fields, b"\r\n", data)))
