"""A node's place in a replica of several nodes: its address, its interface, and the port where ranks meet."""

import socket
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from pathlib import Path

from llmgw.host.adapters import IB_ROOT
from llmgw.host.network import interface_addresses
from llmgw.proto.ports import RENDEZVOUS_PORTS
from llmgw.util.errors import Refused
from llmgw.util.files import read_system_file

PORTS = RENDEZVOUS_PORTS.numbers[::20]
"""The first of each block. SGLang uses up to 13 after the rendezvous too."""


def free_port(taken: Collection[int | None]) -> int:
    for first in PORTS:
        if first not in taken and _all_free(range(first, first + PORTS.step)):
            return first
    raise Refused(
        f"no {PORTS.step} ports in a row are free between {PORTS.start} and {PORTS.stop - 1}, "
        "where ranks meet; stop what uses them"
    )


def _all_free(ports: range) -> bool:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with ExitStack() as held:
        try:
            for port in ports:
                held.enter_context(socket.create_server(("", port), family=family, dualstack_ipv6=both))
        except OSError:
            return False
    return True


def fabric_address(adapters: Iterable[str], ib_root: Path | None) -> str | None:
    """That of the first adapter to have one, through IPoIB or as RoCE's Ethernet side."""
    addresses = interface_addresses()
    for adapter in adapters:
        folder = (ib_root or IB_ROOT) / adapter.partition(":")[0]
        # The first names the bond or VLAN where RoCE runs over one.
        names = [read_system_file(file) for file in sorted(folder.glob("ports/*/gid_attrs/ndevs/*"))]
        for name in names + sorted(each.name for each in folder.glob("device/net/*")):
            if addresses.get(name):
                return addresses[name][0]
    return None


def interface_of(address: str) -> str | None:
    return next((name for name, owned in interface_addresses().items() if address in owned), None)
