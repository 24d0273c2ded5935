"""The TCP ports that a node's agent, its replicas and Slurm's `srun` use."""

import re
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator


class PortRange(NamedTuple):
    """TCP ports, with both ends included."""

    first: int
    last: int

    @classmethod
    def parse(cls, text: str) -> "PortRange":
        found = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:[-:\u2013]\s*([0-9]{1,5})\s*)?", text)
        if found is None:
            raise ValueError(
                f"{text[:40]!r} is not a range of ports; write FIRST-LAST, such as {RUNNER_PORTS}"
            )
        ports = cls(int(found[1]), int(found[2] or found[1]))
        if not 1024 <= ports.first <= ports.last <= 65535:
            raise ValueError(f"{ports} must lie between 1024 and 65535, with the lower port first")
        return ports

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"

    @property
    def numbers(self) -> range:
        return range(self.first, self.last + 1)


PEER_PORT = 7444
RUNNER_PORTS = PortRange(59000, 59499)
"""Among those that Linux picks from, since a firewall that was set up for release 0.1.0 allows only those."""
SRUN_PORTS = PortRange(60001, 60999)
"""Among those that Linux picks from, for the same reason."""
RENDEZVOUS_PORTS = PortRange(61000, 62999)
"""Above those that Linux picks from, since they are chosen long before an engine listens on them."""


def _check_runner_ports(given: object) -> str:
    ports = PortRange.parse(str(given))
    if ports.first <= RENDEZVOUS_PORTS.last and RENDEZVOUS_PORTS.first <= ports.last:
        raise ValueError(
            f"{ports} overlaps {RENDEZVOUS_PORTS}, where engines meet; choose ports outside that"
        )
    return str(ports)


RunnerPorts = Annotated[str, BeforeValidator(_check_runner_ports)]
