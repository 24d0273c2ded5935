"""`host:port`, as configuration files and flags give it."""

import ipaddress
import re
from typing import NamedTuple

AGENT_API_PORT = 7443
_HOST_NAME = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,251}[A-Za-z0-9_.])?")


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def check_host(host: str) -> str:
    if not _HOST_NAME.fullmatch(host) and not (ip_of(host) and re.fullmatch(r"[\w:.%-]+", host)):
        raise ValueError(f"{host!r} is not a host name or an IP address")
    return host


class Address(NamedTuple):
    """A host and a port to listen on or to dial."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> "Address":
        text = text.strip()
        match = re.fullmatch(r"(?:\[(.+)\]|([^:\[\]]*))(?::([0-9]{1,5}))?", text)
        host, port = (match[1] or match[2] or "0.0.0.0", match[3]) if match else (text, None)
        number = int(port) if port else default_port
        if not text or number is None or not 0 < number < 65536:
            raise ValueError(f"{text!r} is not host:port, such as 127.0.0.1:8080 or [::1]:8080")
        return cls(check_host(host), number)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        ip = ip_of(self.host)
        return ip.is_loopback if ip else self.host == "localhost"

    @property
    def is_wildcard(self) -> bool:
        ip = ip_of(self.host)
        return bool(ip and ip.is_unspecified)

    def dialable(self) -> "Address":
        """Where a process on the same machine reaches a listener on this address."""
        if not self.is_wildcard:
            return self
        return Address("::1" if ":" in self.host else "127.0.0.1", self.port)
