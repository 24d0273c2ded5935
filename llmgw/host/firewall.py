"""Finds this machine's firewall, and words the commands that open ports in it. It changes nothing."""

import ipaddress
import json
import shlex
from contextlib import suppress
from dataclasses import dataclass

from llmgw.host.programs import attempt
from llmgw.proto.ports import PortRange

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True)
class Opening:
    """TCP connections that a firewall is to let in."""

    source: Network
    interface: str | None
    """Where they arrive."""
    ports: PortRange


@dataclass(frozen=True)
class Rule:
    """How to make an opening in one firewall."""

    firewall: str
    commands: list[list[str]]
    lasts: bool
    """Whether it outlasts a reboot."""

    @property
    def shell_line(self) -> str:
        return " && ".join(shlex.join(["sudo", *command]) for command in self.commands)


def rule_for(opening: Opening) -> Rule | None:
    """None if no firewall is found. The first two come first because they work through the last two."""
    return _firewalld(opening) or _ufw(opening) or _iptables(opening) or _nftables(opening)


def _output(*command: str) -> str | None:
    done = attempt(*command)
    return None if done.returncode else done.stdout


def _firewalld(opening: Opening) -> Rule | None:
    if (zones := _output("firewall-cmd", "--get-active-zones")) is None:
        return None
    zone = zone_of(opening, zones) or _output("firewall-cmd", "--get-default-zone") or "public"
    rule = (
        f"rule family=ipv{opening.source.version} source address={opening.source} "
        f"port port={_with_dash(opening.ports)} protocol=tcp accept"
    )
    now = ["firewall-cmd", f"--zone={zone.strip()}", f"--add-rich-rule={rule}"]
    # Not `--reload`, which would drop the rules that others have not made permanent.
    return Rule("firewalld", [now, [*now, "--permanent"]], lasts=True)


def zone_of(opening: Opening, active_zones: str) -> str | None:
    """A zone that has the source comes before the interface's. None stands for the default zone."""
    zone, by_interface = None, None
    for line in filter(str.strip, active_zones.splitlines()):
        first, *members = line.split()
        if not line[0].isspace():
            zone = first
        elif first == "interfaces:" and opening.interface in members:
            by_interface = zone
        elif first == "sources:" and any(_holds(member, opening.source) for member in members):
            return zone
    return by_interface


def _holds(member: str, source: Network) -> bool:
    # A source may also be a MAC address or an ipset.
    with suppress(ValueError):
        network = ipaddress.ip_network(member, strict=False)
        return source.network_address in network and source.broadcast_address in network
    return False


def _ufw(opening: Opening) -> Rule | None:
    if not (_output("ufw", "status") or "").startswith("Status: active"):
        return None
    command = ["ufw", "prepend", "allow", "proto", "tcp", "from", str(opening.source)]
    return Rule("ufw", [[*command, "to", "any", "port", _with_colon(opening.ports)]], lasts=True)


def _nftables(opening: Opening) -> Rule | None:
    """A packet passes every chain on the input hook, and one of them is enough to drop it."""
    try:
        listed = json.loads(_output("nft", "--json", "list", "chains") or "")["nftables"]
    except (ValueError, KeyError):
        return None
    family = "ip" if opening.source.version == 4 else "ip6"
    rule = [family, "saddr", str(opening.source), "tcp", "dport", _with_dash(opening.ports), "accept"]
    commands = []
    for chain in (each["chain"] for each in listed if "chain" in each):
        place = [chain["family"], chain["table"], chain["name"]]
        filters = (chain.get("hook"), chain.get("type")) == ("input", "filter")
        # iptables keeps its rules in chains called INPUT, and cannot read what nft adds there.
        if filters and (place[0] == "inet" or (place[0] == family and place[2] != "INPUT")):
            commands.append(["nft", "insert", "rule", *place, *rule])
    return Rule("nftables", commands, lasts=False) if commands else None


def _iptables(opening: Opening) -> Rule | None:
    program = "iptables" if opening.source.version == 4 else "ip6tables"
    rules = _output(program, "-S", "INPUT") or ""
    if "DROP" not in rules and "REJECT" not in rules:
        return None
    match = ["-p", "tcp", "-s", str(opening.source), "--dport", _with_colon(opening.ports)]
    return Rule("iptables", [[program, "-I", "INPUT", *match, "-j", "ACCEPT"]], lasts=False)


def _with_dash(ports: PortRange) -> str:
    return str(ports.first) if ports.first == ports.last else str(ports)


def _with_colon(ports: PortRange) -> str:
    return _with_dash(ports).replace("-", ":")
