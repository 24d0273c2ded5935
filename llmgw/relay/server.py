"""An HTTP/1.1 server that works in callbacks. A subclass says what a request gets."""

import asyncio
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from llmgw.relay.bounds import Bounds, Share
from llmgw.relay.caller import Caller
from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange
from llmgw.relay.tls import following


class Server(ABC):
    """Accepts connections, and holds them to its bounds. A subclass answers their requests."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.callers: set[Caller] = set()
        self.held = 0
        """The bytes of all open requests, and of answers that are left unread."""
        self.unowned = Share()
        self.stopping = False
        self._listening: list[asyncio.Server] = []
        self._timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def on_head(self, exchange: Exchange) -> None:
        """Answers, raises `ApiError`, or gives the exchange a job and, now or later, accepts it."""

    @abstractmethod
    def refuse(self, exchange: Exchange, error: ApiError) -> None:
        """Answers an exchange that has no job."""

    def new_caller(self) -> Caller:
        return Caller(self)

    def fail(self, exchange: Exchange, error: ApiError) -> None:
        if exchange.job is None:
            self.refuse(exchange, error)
        else:
            exchange.job.fail(error)

    async def listen(self, sock: socket.socket, tls: Callable[[], ssl.SSLContext] | None) -> None:
        """`tls` is asked in each handshake, so a renewed certificate needs no restart."""
        loop = asyncio.get_running_loop()
        first = following(tls) if tls else None
        timeout = self.bounds.silence if tls else None
        self._listening.append(
            await loop.create_server(
                self.new_caller, sock=sock, ssl=first, ssl_handshake_timeout=timeout, backlog=4096
            )
        )
        if self._timer is None:
            self._tick()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self.bounds.tick, self._tick)
        now = time.monotonic()
        for caller in list(self.callers):
            caller.tick(now)

    def stop_accepting(self) -> None:
        """Each open connection may still bring one request."""
        self.stopping = True
        while self._listening:
            self._listening.pop().close()

    def stop_listening(self) -> None:
        """Open requests are answered, and are their connections' last."""
        self.stop_accepting()
        for caller in list(self.callers):
            caller.close_when_answered()

    def close(self) -> None:
        """Cuts every connection."""
        self.stop_accepting()
        if self._timer is not None:
            self._timer.cancel()
        for caller in list(self.callers):
            caller.abort()
