"""Runs Temporal with all its ports closed, and relays unix sockets to it.

The embedded Temporal has no authentication, and whoever reaches it is root on every node. It runs in a network
namespace of its own, or else on sockets that take only connections signed with this process's key. The only ways in
are the unix sockets, in a folder that only the server can enter.

Run as a file, in that folder: `jail.py namespace|signed|open COMMAND...`. It loads no third-party package, and
ends when its standard input does.
"""

import asyncio
import fcntl
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[3]))

from llmgw.host.private_ports import Maker, enter_network_namespace, sealed_sockets
from llmgw.host.socket_hook import hooked_thread
from llmgw.util.linux import die_with_parent

GRPC_SOCKET = "grpc.sock"
UI_SOCKET = "ui.sock"
NOT_POSSIBLE = 77
"""The exit status when this machine does not allow the mode."""
CONNECT_TIMEOUT = 0.5


def _free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()
    sink.close()


async def _relay(
    new_socket: Maker,
    port: int,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    inner = new_socket(socket.AF_INET)
    inner.setblocking(False)
    inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        # Before Temporal listens, the kernel's refusal is unsigned, and so is never heard.
        async with asyncio.timeout(CONNECT_TIMEOUT):
            await asyncio.get_running_loop().sock_connect(inner, ("127.0.0.1", port))
        inner_reader, inner_writer = await asyncio.open_connection(sock=inner)
    except OSError:
        inner.close()
        writer.close()
        return
    await asyncio.gather(_pump(reader, inner_writer), _pump(inner_reader, writer))


async def _serve(temporal: "subprocess.Popen[bytes]", new_socket: Maker, ports: list[int]) -> int:
    for name, port in zip((GRPC_SOCKET, UI_SOCKET), ports, strict=True):
        await asyncio.start_unix_server(partial(_relay, new_socket, port), name, backlog=1024)

    def stop() -> None:
        asyncio.get_running_loop().remove_reader(sys.stdin)
        # Its database is safe at any moment, and a polite stop would wait for every open poll.
        with suppress(ProcessLookupError):
            temporal.kill()

    asyncio.get_running_loop().add_reader(sys.stdin, stop)
    return await asyncio.to_thread(temporal.wait)


def _start(command: list[str], lock: int, ports: list[int]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [*command, "--ip", "127.0.0.1", "--port", str(ports[0]), "--ui-port", str(ports[1])],
        stdin=subprocess.DEVNULL,
        # Temporal holds the lock too, so that two never have the database open.
        pass_fds=[lock],
        preexec_fn=die_with_parent,
    )


def main() -> None:
    mode, *command = sys.argv[1:]
    os.umask(0o177)
    new_socket: Maker = sealed_sockets() if mode == "signed" else socket.socket
    try:
        if mode == "namespace":
            enter_network_namespace()
        starter = hooked_thread(new_socket) if mode == "signed" else ThreadPoolExecutor(1)
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        sys.exit(NOT_POSSIBLE)
    if command:
        lock = os.open("temporal.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        ports = [7233, 8233] if mode == "namespace" else _free_ports(2)
        temporal = starter.submit(_start, command, lock, ports).result()
        os._exit(1 if asyncio.run(_serve(temporal, new_socket, ports)) else 0)


if __name__ == "__main__":
    main()
