"""Closes the ports of programs that have no authentication. It needs only the standard library.

It makes TCP sockets with one or both of two guards. Neither outlives the processes.

- A filter drops connections from all but some addresses. Recent kernels allow one only with CAP_NET_ADMIN.
- A signature (RFC 2385) with a secret key keeps out this machine's other users too. A socket that has a key sends to
  any address at a tenth of the speed, since it loses segmentation offload.
"""

import fcntl
import os
import socket
import struct
from collections.abc import Callable, Iterable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from llmgw.host.socket_hook import (
    AND,
    IF_EQUAL,
    JUMP,
    LOAD_BYTE,
    LOAD_MEMORY,
    LOAD_WORD,
    RETURN,
    SHIFT_RIGHT,
    STORE,
    Instruction,
    Program,
)
from llmgw.util.linux import checked, libc

Maker = Callable[[int], socket.socket]
"""Makes a TCP socket of an address family."""

_SO_ATTACH_FILTER, _TCP_MD5SIG_EXT, _BY_PREFIX = 26, 32, 1
_IP_HEADER = 0xFFF00000
_TCP_FLAGS, _SYN, _ACK = 13, 0x02, 0x10
_ADMIT: Instruction = (RETURN, 0, 0, 0xFFFFFFFF)
_DROP: Instruction = (RETURN, 0, 0, 0)
_CLONE_NEWNET, _CLONE_NEWUSER = 0x40000000, 0x10000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def _admitting(addresses: set[IPv4Address | IPv6Address]) -> Program:
    """It judges only a connection's first packet, so the program's own calls to other machines still work."""
    four: list[Instruction] = [(LOAD_WORD, 0, 0, _IP_HEADER + 12)]
    six: list[Instruction] = []
    for word in range(4):
        six += [(LOAD_WORD, 0, 0, _IP_HEADER + 8 + 4 * word), (STORE, 0, 0, word)]
    for address in addresses:
        if address.version == 4:
            four += [(IF_EQUAL, 0, 1, int(address)), _ADMIT]
            continue
        for word, value in enumerate(struct.unpack("!4I", address.packed)):
            six += [(LOAD_MEMORY, 0, 0, word), (IF_EQUAL, 0, 7 - 2 * word, value)]
        six.append(_ADMIT)
    four += [(SHIFT_RIGHT, 0, 0, 24), (IF_EQUAL, 0, 1, 127), _ADMIT, _DROP]
    opens = [(LOAD_BYTE, 0, 0, _TCP_FLAGS), (AND, 0, 0, _SYN | _ACK), (IF_EQUAL, 1, 0, _SYN), _ADMIT]
    by_version = [(LOAD_BYTE, 0, 0, _IP_HEADER), (SHIFT_RIGHT, 0, 0, 4), (IF_EQUAL, 1, 0, 4)]
    return Program([*opens, *by_version, (JUMP, 0, 0, len(four)), *four, *six, _DROP])


def _signing(family: int, address: IPv4Address | IPv6Address, prefix: int, key: bytes) -> bytes:
    """The kernel's `tcp_md5sig`."""
    if family == socket.AF_INET:
        peer = struct.pack("H2x4s", family, address.packed)
    else:
        peer = struct.pack("H6x16s", family, (b"\0" * 10 + b"\xff\xff" + address.packed)[-16:])
    return struct.pack("128sBBHi80s", peer, _BY_PREFIX, prefix, len(key), 0, key)


def _maker(admitting: Program | None, signed: Sequence[tuple[IPv4Address | IPv6Address, int]]) -> Maker:
    key = os.urandom(32)

    def make(family: int) -> socket.socket:
        made = socket.socket(family)
        try:
            if admitting:
                made.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, admitting.header)
            for address, prefix in signed:
                if family == socket.AF_INET6 or address.version == 4:
                    made.setsockopt(
                        socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, _signing(family, address, prefix, key)
                    )
        except OSError:
            made.close()
            raise
        return made

    return make


def sealed_sockets() -> Maker:
    """They talk to each other, and to nothing else."""
    return _maker(None, [(ip_address("0.0.0.0"), 0), (ip_address("::"), 0)])


def private_sockets(own: Iterable[str]) -> Maker:
    """They take connections only from each other, and can call other machines. `own` are this one's addresses."""
    local = {ip_address(address) for address in (*own, "::1")}
    prefixes = [(ip_address("127.0.0.0"), 8), *((each, each.max_prefixlen) for each in local)]
    return _maker(_admitting(local), prefixes)


def sockets_open_to(addresses: Iterable[str]) -> Maker:
    """They take connections from any user at these addresses, or on loopback."""
    return _maker(_admitting({ip_address(address) for address in (*addresses, "::1")}), [])


def enter_network_namespace() -> None:
    """Leaves this process with a loopback of its own, and no other network."""
    user, group = os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNET) != 0:
        checked(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET))
        maps = (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"))
        for file, line in maps:
            Path("/proc/self", file).write_text(line)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
