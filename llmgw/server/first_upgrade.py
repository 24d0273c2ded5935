"""Replaces a gateway of release 0.1.0, which cannot hand over its port, without closing that port.

Root opens a second socket on the same port, and offers it to the new gateway as a running one would. The kernel
sends new connections to the old socket until the new gateway is ready, and to the second socket from then on.
"""

import asyncio
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from llmgw.gateway import service
from llmgw.gateway.handover import Handover
from llmgw.host import systemd
from llmgw.host.socket_hook import RETURN, Program
from llmgw.server import gateway_view
from llmgw.util.files import write_atomic
from llmgw.util.linux import die_with_parent, libc

LAST_ARRIVALS = 2.0
"""For connections that the old gateway has just got to send their requests. At SIGTERM it closes the silent ones."""
_DROP_IN = Path("/run/systemd/system/llmgw-gateway.service.d/first-upgrade.conf")
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_SO_ATTACH_REUSEPORT_CBPF = 51


def find(unit: str) -> psutil.Process | None:
    """The first process of such a gateway, if it still listens. systemd may have let go of it already."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if (
                process.username() == gateway_view.USER
                and f"/{unit}" in Path(f"/proc/{process.pid}/cgroup").read_text()
                and service.UNIT_VARIABLE not in process.environ()
                and _listening(process) is not None
            ):
                found.append(process)
    return next((process for process in found if process.parent() not in found), None)


def _listening(process: psutil.Process) -> int | None:
    with suppress(psutil.Error):
        return next(
            (each.fd for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN), None
        )
    return None


def _socket_of(process: psutil.Process) -> socket.socket | None:
    """None before Linux 5.6, and where root may not look into other processes."""
    syscall = libc.syscall
    if (number := _listening(process)) is None or (handle := syscall(_PIDFD_OPEN, process.pid, 0)) < 0:
        return None
    descriptor = syscall(_PIDFD_GETFD, handle, number, 0)
    os.close(handle)
    return socket.socket(fileno=descriptor) if descriptor >= 0 else None


def _steer(sock: socket.socket, index: int) -> None:
    """Sends new connections to one of the sockets that share the port. They are numbered by age."""
    program = Program([(RETURN, 0, 0, index)])
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program.header)


def _let_go(unit: str) -> None:
    """Makes systemd count the unit as stopped, with its processes still serving."""
    _DROP_IN.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(_DROP_IN, "[Service]\nKillMode=none\n", 0o644)
    try:
        systemd.systemctl("daemon-reload")
        systemd.systemctl("stop", unit)
    finally:
        _DROP_IN.unlink()
        systemd.systemctl("daemon-reload")


@contextmanager
def replacing(old: psutil.Process, unit: str, folder: Path) -> Iterator[None]:
    """Start the new gateway in the block. If that fails, the old one keeps serving."""
    _let_go(unit)
    if (sock := _socket_of(old)) is None:
        # The port is then closed until the new gateway has started, but not until the old streams end.
        old.terminate()
        yield
        return
    handover = Handover(folder, service.NAME)
    handover.lock()
    if (child := os.fork()) == 0:
        try:
            _stand_in(old, sock, handover)
        finally:
            os._exit(0)
    sock.close()
    try:
        yield
    except BaseException:
        os.kill(child, signal.SIGINT)
        raise
    finally:
        os.waitpid(child, 0)
        handover.unlock()


def _stand_in(old: psutil.Process, sock: socket.socket, handover: Handover) -> None:
    # As the gateway's user, since the folder is theirs, and only one user's sockets can share a port.
    user = gateway_view.user()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    second = socket.socket(sock.family)
    os.fchown(second.fileno(), user.pw_uid, user.pw_gid)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        second.setsockopt(socket.SOL_SOCKET, option, 1)
    if sock.family == socket.AF_INET6:
        second.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    second.bind(sock.getsockname())
    second.listen(4096)
    _steer(second, 0)
    sock.close()
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    die_with_parent(signal.SIGINT)
    asyncio.run(handover.offer(second))
    # From here on the old gateway must be stopped, whatever becomes of `server init`.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _steer(second, 1)
    time.sleep(LAST_ARRIVALS)
    old.terminate()
