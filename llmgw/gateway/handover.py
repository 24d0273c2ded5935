"""Passes the listening socket from a running gateway to the one that replaces it, so that the port never closes.

The two meet on a Unix socket in the gateway's folder:

1. The new gateway connects, and the old one sends its listening socket. The old one goes on serving.
2. The new gateway starts to accept, and sends `READY`.
3. The old one stops accepting, and finishes what it has.

Neighbouring releases must agree on these steps.
"""

import asyncio
import fcntl
import logging
import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llmgw.host.network import listen_on
from llmgw.proto.address import Address

log = logging.getLogger(__name__)

READY = b"ready"
ANSWER_WITHIN = 20.0
_SETTING = "`listen` in server.yaml"


class Handover:
    """Takes the listening socket from the gateway before, and offers it to the next. Made before the fork."""

    def __init__(self, folder: Path, name: str) -> None:
        """A gateway replaces the one that has the same `folder` and `name`."""
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        # Through the descriptor, since a socket's path may have only 107 bytes.
        self._path = Path(f"/proc/self/fd/{self._folder}/{name}.sock")
        self._predecessor: socket.socket | None = None

    def listen(self, address: Address) -> socket.socket:
        """The running gateway's socket, or a new one if none runs or it has another address."""
        self.lock()
        try:
            if (old := self._ask()) is None:
                return listen_on(address, _SETTING)
            if _is_bound_to(old, address):
                return old
            with old:
                return _listen_beside(old, address)
        except BaseException:
            self.unlock()
            raise

    def lock(self) -> None:
        """Held until `offer`. Of two gateways that start together, the second then replaces the first."""
        fcntl.flock(self._folder, fcntl.LOCK_EX)

    def unlock(self) -> None:
        fcntl.flock(self._folder, fcntl.LOCK_UN)

    def _ask(self) -> socket.socket | None:
        peer = socket.socket(socket.AF_UNIX)
        peer.settimeout(ANSWER_WITHIN)
        with suppress(OSError):
            peer.connect(str(self._path))
            if descriptors := socket.recv_fds(peer, 1, 1)[1]:
                self._predecessor = peer
                return socket.socket(fileno=descriptors[0])
        peer.close()
        return None

    @property
    def predecessor_serves(self) -> bool:
        """It hangs up when it stops accepting."""
        return self._predecessor is not None and not select.select([self._predecessor], [], [], 0)[0]

    def take_over(self) -> None:
        """Call it once this gateway accepts connections."""
        if self._predecessor:
            with suppress(OSError):
                self._predecessor.sendall(READY)

    async def offer(self, sock: socket.socket, on_asked: Callable[[], None] = lambda: None) -> None:
        """Returns once another gateway has taken over."""
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as meeting:
            meeting.setblocking(False)
            await self._bind(meeting)
            while True:
                with suppress(OSError), (await loop.sock_accept(meeting))[0] as peer:
                    on_asked()
                    socket.send_fds(peer, [b"!"], [sock.fileno()])
                    if await loop.sock_recv(peer, len(READY)) == READY:
                        return
                    log.warning("a new gateway did not start; this one keeps serving")
                await asyncio.sleep(0.1)

    async def _bind(self, meeting: socket.socket) -> None:
        warned = False
        while True:
            try:
                self._path.unlink(missing_ok=True)
                meeting.bind(str(self._path))
                self._path.chmod(0o600)
                meeting.listen()
            except OSError as error:
                if not warned:
                    log.warning("no new gateway can take over the port yet: %s", error.strerror)
                warned = True
            else:
                return
            finally:
                self.unlock()
            await asyncio.sleep(1)


def _is_bound_to(sock: socket.socket, address: Address) -> bool:
    with suppress(OSError):
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        return bool(found[0][4][:2] == sock.getsockname()[:2])
    return False


def _listen_beside(old: socket.socket, address: Address) -> socket.socket:
    """0.0.0.0 and a single address can have the same port only while both sockets allow it."""
    if old.getsockname()[1] != address.port:
        return listen_on(address, _SETTING)
    old.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return listen_on(address, _SETTING, share=True)
