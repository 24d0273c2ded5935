"""RDMA adapters, as sysfs lists them, and the fabrics that they suggest."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from llmgw.proto.doctor import FabricSuggestion
from llmgw.util.files import read_system_file
from llmgw.util.readable import naturally

IB_ROOT = Path("/sys/class/infiniband")
_NO_PREFIX = ("fe80:0000:0000:0000", "0000:0000:0000:0000")


@dataclass(frozen=True)
class Port:
    """One port of an RDMA adapter, as sysfs describes it."""

    adapter: str
    link_layer: str
    """`InfiniBand`, or `Ethernet` for RoCE."""
    active: bool
    rate: str
    prefix: str | None
    """The InfiniBand subnet's, where its manager was given one of its own."""
    sm_lid: str

    @property
    def usable(self) -> bool:
        return self.active and self.link_layer in ("InfiniBand", "Ethernet")


def read_ports(root: Path | None) -> list[Port]:
    ports = []
    for folder in (root or IB_ROOT).glob("*/ports/*"):
        adapter, layer = folder.parent.parent.name, read_system_file(folder / "link_layer")[:20]
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,63}", adapter):
            continue
        prefix = read_system_file(folder / "gids/0").lower()[:19]
        own = prefix not in _NO_PREFIX and re.fullmatch(r"[0-9a-f]{4}(:[0-9a-f]{4}){3}", prefix)
        ports.append(
            Port(
                adapter,
                link_layer=layer,
                active=read_system_file(folder / "state").endswith("ACTIVE"),
                rate=read_system_file(folder / "rate").partition(" (")[0][:20],
                prefix=prefix if own and layer == "InfiniBand" else None,
                sm_lid=read_system_file(folder / "sm_lid") if layer == "InfiniBand" else "",
            )
        )
    return sorted(ports, key=lambda port: naturally(port.adapter))


def suggest_fabrics(ports: list[Port]) -> list[FabricSuggestion]:
    """Only a subnet prefix of its own identifies a fabric: separate ones often share the default and `sm_lid`."""
    groups: dict[tuple[str, str], list[Port]] = defaultdict(list)
    for port in ports:
        if port.usable:
            groups[port.link_layer, port.prefix or port.sm_lid].append(port)
    suggestions: list[FabricSuggestion] = []
    for members in list(groups.values())[:64]:
        first = members[0]
        stem, kind = ("ib", "InfiniBand") if first.link_layer == "InfiniBand" else ("roce", "RoCE")
        number = sum(each.name.startswith(stem) for each in suggestions)
        rates = " and ".join(sorted({port.rate for port in members if port.rate})[:4])
        subnet = f", subnet {first.prefix}" if first.prefix else ""
        suggestions.append(
            FabricSuggestion(
                name=f"{stem}{number}",
                adapters=list(dict.fromkeys(port.adapter for port in members))[:64],
                identity=f"infiniband/{first.prefix}" if first.prefix else None,
                description=kind + (f" at {rates}" if rates else "") + subnet,
            )
        )
    return suggestions
