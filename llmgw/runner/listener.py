"""The runner's port: mutual TLS, for gateways and servers only."""

import asyncio
import fcntl
import socket
import ssl
import termios
import time
from collections.abc import Callable

from llmgw.proto.runner import RUNNER_BODY
from llmgw.relay.bounds import Bounds
from llmgw.relay.caller import Caller
from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange
from llmgw.relay.server import Server
from llmgw.relay.sockets import notice_dead_peer
from llmgw.relay.tls import CurrentContext
from llmgw.runner.revoked import RevokedKeys, key_fingerprint
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Role, peer_identity

# A gateway has bounds of its own, which these must not undercut. An idle connection is kept for longer than
# a pool keeps it, so that it is the caller who closes.
BOUNDS = Bounds(
    head=64 * 1024, body=RUNNER_BODY, all_bodies=8 * RUNNER_BODY, silence=60, keep_alive=120, stalled=3600
)


class _Peer(Caller):
    """A caller's connection, with what its certificate says of it."""

    role: Role | None = None
    expires = 0.0
    fingerprint = ""
    _socket: socket.socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        certificate = transport.get_extra_info("peercert")
        self._socket = transport.get_extra_info("socket")
        try:
            notice_dead_peer(self._socket)
            self.expires = ssl.cert_time_to_seconds(certificate["notAfter"])
            self.fingerprint = key_fingerprint(transport.get_extra_info("ssl_object").getpeercert(True))
            self.role = peer_identity(certificate).role
        except (KeyError, ValueError, OSError):
            self.transport.abort()

    @property
    def undelivered(self) -> bool:
        try:
            queued = fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4))
        except (OSError, ValueError):
            return False
        return any(queued) or (not self.transport.is_closing() and self.has_unsent)


class Listener(Server):
    """Accepts a runner's connections, and lets only gateways and servers with valid certificates through."""

    def __init__(self, handler: Callable[[Exchange, Role], None], credentials: Credentials) -> None:
        super().__init__(BOUNDS)
        self._handler = handler
        self._revoked = RevokedKeys(credentials.revocations)
        self._context = CurrentContext(credentials, Credentials.server_context)

    async def start(self, sock: socket.socket) -> None:
        await self.listen(sock, self._context)

    @property
    def undelivered(self) -> bool:
        """Whether a caller has yet to acknowledge something that was written."""
        return any(isinstance(caller, _Peer) and caller.undelivered for caller in self.callers)

    def new_caller(self) -> Caller:
        return _Peer(self)

    def on_head(self, exchange: Exchange) -> None:
        peer = exchange.caller
        if not isinstance(peer, _Peer) or peer.role not in (Role.GATEWAY, Role.SERVER):
            exchange.keep_alive = False
            raise ApiError(403, "forbidden", "a runner answers only gateways and servers")
        # The handshake checked this too, but a connection can outlast its certificate.
        if time.time() > peer.expires:
            exchange.keep_alive = False
            raise ApiError(403, "certificate_expired", "the certificate has expired; renew it")
        if peer.fingerprint in self._revoked:
            exchange.keep_alive = False
            raise ApiError(403, "certificate_revoked", "this gateway's certificate is revoked")
        self._handler(exchange, peer.role)

    def refuse(self, exchange: Exchange, error: ApiError) -> None:
        exchange.reply(error.status, error.fields, error.openai_body())
