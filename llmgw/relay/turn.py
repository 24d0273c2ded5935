"""Orders one turn of the event loop: first all its reads, then the work on them, step by step, then all its writes.

A request runs through more code than the CPU can keep in its caches and predict, and so does a system call. Both cost
much less when the same short stretch is run for one request after another. Nothing here waits for a timer or for
more data.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVarTuple
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)

SMALL = 16 * 1024
"""A connection holds one read and one write of up to this size, so a slow reader still holds its sender back."""
TOGETHER = 64
"""Reads that go through their steps side by side. Until a step refuses it, each request counts as memory in use."""


Arguments = TypeVarTuple("Arguments")


class Stepper(Protocol):
    """Does its work in steps of a turn."""

    def on_fault(self, error: Exception) -> None:
        """One of its steps has raised this."""


_Step = tuple[Stepper, Callable[..., None], tuple[Any, ...]]


class Turn:
    """The reads, the steps and the writes of one loop that wait for the end of its present turn."""

    def __init__(self) -> None:
        self.inlets: list[Inlet] = []
        self.outlets: list[Outlet] = []
        self.is_due = False
        self._steps: list[_Step] | None = None
        """None unless the reads are being handled."""

    def then(self, owner: Stepper, step: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """Calls `step` once the turn's other requests have got as far, or at once if the turn is not ending.

        No other callback of the loop comes in between, so no client can have left meanwhile. Call it last.
        """
        if self._steps is None:
            step(*arguments)
        else:
            self._steps.append((owner, step, arguments))

    def end_soon(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_due = True
        loop.call_soon(self._end)

    def _end(self) -> None:
        while group := self.inlets[:TOGETHER]:
            del self.inlets[:TOGETHER]
            self._handle(group)
        self.is_due = False
        for outlet in self.outlets:
            try:
                outlet.flush()
            except Exception:
                log.exception("cannot write to a connection")
                outlet.transport.abort()
        self.outlets.clear()

    def _handle(self, inlets: list["Inlet"]) -> None:
        steps: list[_Step] = []
        self._steps = steps
        # One connection's fault must not hold up the others.
        for inlet in inlets:
            try:
                inlet.take_unread()
            except Exception as error:  # noqa: BLE001
                _report(inlet, error)
        for owner, step, arguments in steps:
            try:
                step(*arguments)
            except Exception as error:  # noqa: BLE001
                _report(owner, error)
        self._steps = None


def _report(owner: Stepper, error: Exception) -> None:
    try:
        owner.on_fault(error)
    except Exception:
        log.exception("cannot end what has failed")


_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, Turn] = WeakKeyDictionary()


class Inlet(asyncio.Protocol, ABC):
    """A protocol that handles its data at the turn's end. Call `take_unread` before handling the connection's end."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.unread = b""
        self.turn = _turns.setdefault(self.loop, Turn())

    @abstractmethod
    def on_data(self, data: bytes) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    def on_fault(self, error: Exception) -> None:
        log.error("cannot handle what a connection received", exc_info=error)
        self.abort()

    def data_received(self, data: bytes) -> None:
        if self.unread or len(data) > SMALL:
            self.unread += data
            self.take_unread()
            return
        self.unread, turn = data, self.turn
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
        self._turn = _turns.setdefault(self._loop, Turn())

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
