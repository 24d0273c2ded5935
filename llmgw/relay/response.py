"""An answer that is awaited, for callers off the request path."""

import asyncio
from typing import Self

from llmgw.relay.connection import Call
from llmgw.relay.errors import UpstreamError

HIGH_WATER = 64 * 1024
"""Reading stops at this many unread bytes."""


class Response:
    """Lets a coroutine await an upstream's answer.

    Use it in a `with`. Leaving before the end closes the connection, which aborts the upstream's work.
    """

    call: Call

    def __init__(self) -> None:
        self.status = 0
        self._unread = bytearray()
        self._ended = False
        self._error: UpstreamError | None = None
        self._changed = asyncio.Event()

    def on_answer(self, call: Call, data: bytes, ended: bool) -> None:
        self.status, self._ended = call.status, ended
        self._unread += data
        call.pause(len(self._unread) >= HIGH_WATER)
        self._changed.set()

    def on_failure(self, error: UpstreamError) -> None:
        self._error = error
        self._changed.set()

    async def read(self) -> bytes:
        """All that has arrived, once there is some; empty at the end. Raises `Broken` if the body is cut."""
        while not self._unread and not self._ended:
            await self._change()
        data = bytes(self._unread)
        self._unread.clear()
        self.call.pause(False)
        return data

    async def read_up_to(self, enough: int) -> bytes:
        """The body, or its start if it is longer than `enough`."""
        pieces, size = [], 0
        while size <= enough and (data := await self.read()):
            pieces.append(data)
            size += len(data)
        return b"".join(pieces)

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._change()

    def close(self) -> None:
        self.call.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _change(self) -> None:
        if self._error is not None:
            raise self._error
        self._changed.clear()
        await self._changed.wait()
