"""A new node's half of the proof that servers can reach its runners, and what to say when they cannot."""

import ipaddress
import os
import select
import socket
import time
from contextlib import suppress

import psutil

from llmgw.host import firewall, rendezvous
from llmgw.host.firewall import Network, Opening, Rule
from llmgw.host.network import PortInUse, address_towards, listen_in, management_address
from llmgw.proto.address import Address
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.onboarding import DIAL_SECONDS, Listening
from llmgw.proto.ports import PortRange

_LISTEN_SECONDS = 120.0
_UNPRIVILEGED = PortRange(1024, 65535)


def listen(config: AgentConfig, greeting: str) -> Listening:
    """Leaves a process that greets one caller at each end of the range, or ends when none has come."""
    host, ports = management_address(config, config.servers[0]), PortRange.parse(config.runner_ports)
    sockets = []
    with suppress(PortInUse):
        sockets.append(listen_in(host, ports, ports.numbers))
        sockets.append(listen_in(host, ports, reversed(ports.numbers)))
    if os.fork() == 0:
        try:
            # ssh waits for whoever has its pipes.
            os.closerange(0, 3)
            _greet(sockets, greeting.encode())
        finally:
            os._exit(0)
    return Listening(host=host, ports=[each.getsockname()[1] for each in sockets])


def _greet(sockets: list[socket.socket], greeting: bytes) -> None:
    deadline = time.monotonic() + _LISTEN_SECONDS
    while sockets and (left := deadline - time.monotonic()) > 0:
        for listener in select.select(sockets, [], [], left)[0]:
            sockets.remove(listener)
            with suppress(OSError), listener, listener.accept()[0] as caller:
                caller.sendall(greeting)


def stop_listening(listening: Listening) -> None:
    """Calls in the server's place, which frees the ports for the next try."""
    for port in listening.ports:
        with suppress(OSError):
            socket.create_connection((listening.host, port), DIAL_SECONDS).close()


def how_to_open(config: AgentConfig, server: str) -> str:
    """`server` is the address that the server's connections come from."""
    own = _management_ip(config)
    ports = PortRange.parse(config.runner_ports)
    rule = firewall.rule_for(Opening(ipaddress.ip_network(server), rendezvous.interface_of(own), ports))
    if rule is None:
        return (
            f"No firewall was found on the machine. Allow TCP {ports} from {server} in the network between "
            "them, or give another address with --mgmt-addr."
        )
    return f"{_instruction(rule)}\nOther servers and gateways need the same rule, with their own addresses."


def how_to_open_for_peers(config: AgentConfig) -> list[str]:
    """NCCL and the engines let the kernel pick their ports, so ranks need them all. No server can try that."""
    warnings = [] if config.fabrics else _how_to_open_for_files(config)
    for name, adapters in config.fabrics.items():
        own = rendezvous.fabric_address(adapters, config.ib_root)
        own = own or _management_ip(config)
        network = _network_of(own)
        rule = network and firewall.rule_for(Opening(network, rendezvous.interface_of(own), _UNPRIVILEGED))
        if rule:
            warnings.append(
                f"warning: a replica on several nodes needs TCP {_UNPRIVILEGED} open to the other nodes of "
                f"{name}, which was not tried. Skip this if it is, and narrow it if {network} has other machines. "
                + _instruction(rule)
            )
    return warnings


def _how_to_open_for_files(config: AgentConfig) -> list[str]:
    own = address_towards(Address.parse(config.servers[0]))
    if config.peer_port is None or (network := _network_of(own)) is None:
        return []
    port = PortRange(config.peer_port, config.peer_port)
    if (rule := firewall.rule_for(Opening(network, rendezvous.interface_of(own), port))) is None:
        return []
    return [
        f"note: nodes pass weights to each other on TCP {config.peer_port}, which was not tried. While it is "
        f"closed, each takes them from the server. {_instruction(rule)}"
    ]


def _instruction(rule: Rule) -> str:
    keep = "" if rule.lasts else ", and add the rule to those that it loads at boot"
    return f"The machine runs {rule.firewall}. Run this there{keep}:\n  {rule.shell_line}"


def _management_ip(config: AgentConfig) -> str:
    host = management_address(config, config.servers[0])
    return str(socket.getaddrinfo(*Address(host, 0), type=socket.SOCK_STREAM)[0][4][0])


def _network_of(address: str) -> Network | None:
    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.address == address and each.netmask:
                prefix = int(ipaddress.ip_address(each.netmask)).bit_count()
                return ipaddress.ip_network((address, prefix), strict=False)
    return None
