"""The gateway's port, from its first request to a graceful stop."""

import asyncio
import socket
import time
import weakref

from llmgw.config.gateway import GatewayTls
from llmgw.gateway.app import App
from llmgw.gateway.certificate import Certificate
from llmgw.gateway.limits import Limits
from llmgw.relay.caller import Caller
from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange
from llmgw.relay.server import Server
from llmgw.relay.sockets import tune_for_relaying

READ_ERROR_WITHIN = 1.0
"""How long a client has to read that the gateway is stopping."""
IDLE_GRACE = 1.0
"""After SIGTERM, how long a connection that is not in use may still bring one request."""


class HttpServer(Server):
    """Serves the app on the gateway's port, and stops without losing a request."""

    def __init__(self, app: App, limits: Limits, tls: GatewayTls | None = None) -> None:
        super().__init__(limits.bounds())
        self._app = app
        self._tls = Certificate(tls) if tls else None
        self._stop = asyncio.Event()
        self._stop_by = self._idle_until = float("inf")
        self._accepted: weakref.WeakSet[Caller] = weakref.WeakSet()
        """With TLS, since a connection is among `callers` only after its handshake."""

    def new_caller(self) -> Caller:
        caller = super().new_caller()
        if self._tls:
            self._accepted.add(caller)
        return caller

    def on_head(self, exchange: Exchange) -> None:
        self._app.on_head(exchange)

    def refuse(self, exchange: Exchange, error: ApiError) -> None:
        self._app.refuse(exchange, error)

    async def start(self, sock: socket.socket) -> None:
        tune_for_relaying()
        await self.listen(sock, self._tls)

    async def stopped(self) -> None:
        await self._stop.wait()

    async def finish(self) -> None:
        """Call it after `stop`. Returns once every request has ended and been counted."""
        try:
            # A client may be sending on a connection that looks idle, so closing that could lose a request.
            # Each connection ends with an answer that says so, or when it would have timed out anyway.
            self.stop_accepting()
            handshakes_until = time.monotonic() + self.bounds.silence
            while True:
                await asyncio.sleep(0.02)
                now = time.monotonic()
                in_handshake = now < handshakes_until and not all(
                    hasattr(c, "transport") for c in self._accepted
                )
                if now >= min(self._stop_by, self._idle_until) or not (self.callers or in_handshake):
                    break
            self.stop_listening()
            while time.monotonic() < self._stop_by and any(map(_busy, self.callers)):
                await asyncio.sleep(0.02)
            message = "the gateway is stopping; send the request again"
            for caller in list(self.callers):
                if exchange := caller.current:
                    self.fail(exchange, ApiError(503, "gateway_stopping", message, retry_after=2))
            until = time.monotonic() + READ_ERROR_WITHIN
            while self.callers and time.monotonic() < until:
                await asyncio.sleep(0.02)
        finally:
            self.close()
            self._app.close()

    def stop(self, grace: float, *, replaced: bool = False) -> None:
        """Takes no more connections, and after `grace` ends the open requests with an error."""
        now = time.monotonic()
        self._stop_by = min(self._stop_by, now + grace)
        if not replaced:
            self._idle_until = min(self._idle_until, now + IDLE_GRACE)
        self._stop.set()


def _busy(caller: Caller) -> bool:
    return caller.current is not None or caller.has_unsent
