"""Orders one turn of the event loop: first all its reads, then the work on them, then all its writes.

A system call runs much of the kernel's network code, and a write often wakes another process. Between two requests,
that empties the CPU's caches, and makes the second one dearer. Nothing here waits for a timer or for more data.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)

SMALL = 16 * 1024
"""A connection holds one read and one write of up to this size, so a slow reader still holds its sender back."""


class _Turn:
    """The connections of one loop that hold something until the end of its present turn."""

    def __init__(self) -> None:
        self.inlets: list[Inlet] = []
        self.outlets: list[Outlet] = []
        self.is_due = False

    def end_soon(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_due = True
        loop.call_soon(self._end)

    def _end(self) -> None:
        # One connection's fault must not hold up the others.
        for inlet in self.inlets:
            try:
                inlet.take_unread()
            except Exception:
                log.exception("cannot handle what a connection received")
                inlet.abort()
        self.inlets.clear()
        self.is_due = False
        for outlet in self.outlets:
            try:
                outlet.flush()
            except Exception:
                log.exception("cannot write to a connection")
                outlet.transport.abort()
        self.outlets.clear()


_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, _Turn] = WeakKeyDictionary()


class Inlet(asyncio.Protocol, ABC):
    """A protocol that handles its data at the turn's end. Call `take_unread` before handling the connection's end."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.unread = b""
        self._turn = _turns.setdefault(self.loop, _Turn())

    @abstractmethod
    def on_data(self, data: bytes) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    def data_received(self, data: bytes) -> None:
        if self.unread or len(data) > SMALL:
            self.unread += data
            self.take_unread()
            return
        self.unread, turn = data, self._turn
        turn.inlets.append(self)
        if not turn.is_due:
            turn.end_soon(self.loop)

    def take_unread(self) -> None:
        if data := self.unread:
            self.unread = b""
            self.on_data(data)


class Outlet:
    """Writes to one transport at the turn's end. Call `flush` before the transport is closed."""

    __slots__ = ("_loop", "_turn", "held", "transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.held = b""
        self._loop = asyncio.get_running_loop()
        self._turn = _turns.setdefault(self._loop, _Turn())

    def write(self, data: bytes) -> None:
        if self.held or len(data) > SMALL:
            self.held += data
            self.flush()
            return
        self.held, turn = data, self._turn
        turn.outlets.append(self)
        if not turn.is_due:
            turn.end_soon(self._loop)

    def flush(self) -> None:
        data, self.held = self.held, b""
        if data and not self.transport.is_closing():
            self.transport.write(data)
