"""This machine's ports and addresses."""

import errno
import re
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

from llmgw.proto.address import Address
from llmgw.proto.agent_config import MachineSettings
from llmgw.proto.ports import PortRange
from llmgw.util.errors import Refused, Unavailable

# Docker names its networks br-<12 hex digits>. A `br-mgmt` is the operator's own, and may well be the way in.
_CONTAINER_BRIDGE = re.compile(r"docker|br-[0-9a-f]{12}$|virbr|cni|podman|lxc|lxd")


class PortInUse(Refused):
    """Other sockets have the port, or all of a range."""


def listen_on(address: Address, setting: str, *, share: bool = False) -> socket.socket:
    """A listening socket, or an error that names the `setting` to change."""
    try:
        family = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server(address, family=family, backlog=4096, reuse_port=share)
    except OSError as error:
        cause = {
            errno.EADDRINUSE: f"port {address.port} is already in use; stop what listens there, or",
            errno.EADDRNOTAVAIL: f"this machine has no address {address.host};",
            errno.EACCES: "only root may use a port below 1024;",
        }.get(error.errno or 0, f"{error.strerror};")
        kind = PortInUse if error.errno == errno.EADDRINUSE else Refused
        raise kind(f"cannot listen on {address}: {cause} change {setting}") from None


def listen_in(host: str, ports: PortRange, order: Iterable[int]) -> socket.socket:
    """On the first free one of the runners' `ports`, which are tried in `order`."""
    for port in order:
        with suppress(PortInUse):
            return listen_on(Address(host, port), "`mgmt_addr` in agent.yaml")
    raise PortInUse(
        f"every port in {ports} is in use, and each replica needs one; widen the range with "
        "`llmgw node add --runner-ports`, or `runner_ports` in agent.yaml, and open it in the firewall"
    )


def own_listener(address: Address, tls: bool, timeout: float) -> HTTPConnection:
    """To a listener on this machine. Its certificate is for a public name, so it is not checked."""
    if not tls:
        return HTTPConnection(*address.dialable(), timeout=timeout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(*address.dialable(), timeout=timeout, context=context)


def address_towards(peer: Address) -> str:
    """This machine's address on the route to `peer`. Connecting a datagram socket sends nothing."""
    family, _, _, _, target = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def own_address() -> str:
    """The address that other machines most likely reach this one at: that of the default route's interface."""
    import psutil

    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    interfaces = psutil.net_if_addrs()
    for route in sorted(routes, key=lambda route: (route[1] != "00000000", int(route[6]))):
        if not _CONTAINER_BRIDGE.match(route[0]):
            for address in interfaces.get(route[0], []):
                if address.family == socket.AF_INET:
                    return address.address
    return "127.0.0.1"


def interface_addresses() -> dict[str, list[str]]:
    """IPv4 first, and without the link-local ones of IPv6, which mean nothing on another machine."""
    import psutil

    return {
        name: [
            each.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in addresses
            if each.family == family and "%" not in each.address
        ]
        for name, addresses in psutil.net_if_addrs().items()
    }


def management_address(settings: MachineSettings, server: str) -> str:
    """Where gateways reach this node's runners."""
    if settings.mgmt_addr:
        return settings.mgmt_addr
    if settings.mgmt_if:
        interfaces = interface_addresses()
        if not interfaces.get(settings.mgmt_if):
            others = ", ".join(sorted(name for name in interfaces if interfaces[name])[:20])
            raise Unavailable(
                f"mgmt_if is {settings.mgmt_if}, which has no address on this machine; these have one: {others}"
            )
        return interfaces[settings.mgmt_if][0]
    try:
        address = address_towards(Address.parse(server))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise Unavailable(f"there is no route to the server at {server}: {cause}") from None
    if Address(address, 0).is_loopback:
        return address
    owner = next((name for name, owned in interface_addresses().items() if address in owned), "")
    if not _CONTAINER_BRIDGE.match(owner):
        return address
    if Address(other := own_address(), 0).is_loopback:
        raise Unavailable(
            f"the route to the server at {server} leaves by the container bridge {owner}, "
            "which other machines cannot reach; set mgmt_addr or mgmt_if"
        )
    return other
