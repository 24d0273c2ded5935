"""The gateway under systemd, which starts a service again only once its main process has ended.

The main process therefore serves nothing. It forks the gateway, and at a restart it ends at once and leaves that
gateway serving until the next one takes over. Each gateway holds one end of a lifeline, a socket pair whose other end
systemd keeps across restarts. When the service stops for good the lifelines close, and every gateway stops.
"""

import os
import signal
import socket
import sys
from contextlib import suppress

UNIT_VARIABLE = "LLMGW_GATEWAY_UNIT"
"""Set by the unit, to a digest of its release and settings."""
RESTART = signal.SIGHUP
NAME = "service"
_FIRST_STORED = 3


def is_service() -> bool:
    return UNIT_VARIABLE in os.environ and "NOTIFY_SOCKET" in os.environ


def notify(message: str, *descriptors: int) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        path = os.environ["NOTIFY_SOCKET"]
        systemd.connect("\0" + path[1:] if path.startswith("@") else path)
        if descriptors:
            socket.send_fds(systemd, [message.encode()], descriptors)
        else:
            systemd.send(message.encode())


def fork_gateway() -> socket.socket:
    """Returns only in the gateway, with its end of the lifeline. Call it before any thread exists."""
    stored = range(_FIRST_STORED, _FIRST_STORED + int(os.environ.get("LISTEN_FDS", "0")))
    kept, own = socket.socketpair()
    lifelines = [kept, *(socket.socket(fileno=descriptor) for descriptor in stored)]
    notify("FDSTORE=1\nFDNAME=lifeline", kept.fileno())
    watched = {RESTART, signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    if (gateway := os.fork()) == 0:
        for lifeline in lifelines:
            lifeline.close()
        # Python closes `own` before the process has ended. Only the kernel closes this copy.
        os.dup(own.fileno())
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return own
    own.close()
    sys.exit(_watch(gateway, lifelines, watched))


def _watch(gateway: int, lifelines: list[socket.socket], watched: set[signal.Signals]) -> int:
    while (caught := signal.sigwait(watched)) == signal.SIGCHLD:
        ended, status = os.waitpid(gateway, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
    if caught == RESTART:
        return 0
    if caught == signal.SIGINT:
        os.kill(gateway, caught)
    for lifeline in lifelines:
        with suppress(OSError):
            lifeline.shutdown(socket.SHUT_WR)
    # Each closes when the last process of its gateway has ended.
    for lifeline in lifelines:
        with suppress(OSError):
            lifeline.setblocking(True)
            lifeline.recv(1)
    return 0
