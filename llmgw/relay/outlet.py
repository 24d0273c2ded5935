"""Makes the small writes of one turn of the event loop together, at the turn's end.

A write runs much of the kernel's network code, and often wakes another process. Between two requests, that empties
the CPU's caches, and the second then costs twice as much. Nothing waits for a timer or for more data.
"""

import asyncio
import logging
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)

SMALL = 16 * 1024
"""A connection holds one write of up to this size, so its transport can still push back in time."""

_due: WeakKeyDictionary[asyncio.AbstractEventLoop, list["Outlet"]] = WeakKeyDictionary()
"""For each loop, the outlets that have been written to in this turn."""


class Outlet:
    """Writes to one transport, in order. Call `flush` before the transport is closed."""

    __slots__ = ("_due", "_loop", "held", "transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.held = b""
        self._loop = asyncio.get_running_loop()
        self._due = _due.setdefault(self._loop, [])

    def write(self, data: bytes) -> None:
        if self.held or len(data) > SMALL:
            self.held += data
            self.flush()
            return
        self.held = data
        if not self._due:
            self._loop.call_soon(_flush_all, self._due)
        self._due.append(self)

    def flush(self) -> None:
        data, self.held = self.held, b""
        if data and not self.transport.is_closing():
            self.transport.write(data)


def _flush_all(due: list[Outlet]) -> None:
    for outlet in due:
        try:
            outlet.flush()
        except Exception:
            # One connection's fault must not keep the others' data back.
            log.exception("cannot write to a connection")
            outlet.transport.abort()
    due.clear()
