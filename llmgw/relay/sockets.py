"""Socket and process settings for holding many long streams."""

import gc
import resource
import socket
from contextlib import suppress

from llmgw.util.linux import libc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def notice_dead_peer(sock: socket.socket) -> None:
    """A machine that loses power closes nothing. This ends a quiet connection to it after 25 s."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


def allow_many_sockets() -> None:
    """Each stream, and each node, takes two descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def tune_for_relaying() -> None:
    """Call it once the process has started up."""
    # A full collection would walk all that was imported, and every open stream would wait for it.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    # Each TLS read asks for 256 KiB, which glibc would otherwise map and unmap every time.
    with suppress(AttributeError):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * 2**20)
