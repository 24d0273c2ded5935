"""Where a request comes from, and under which name it reached this server."""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.requests import Request

from llmgw.config.server import ServerConfig
from llmgw.proto.address import Address, ip_of


def _plain(name: str) -> str:
    return name.lower().removesuffix(".")


def own_names(config: ServerConfig) -> set[str]:
    listen = Address.parse(config.admin_listen).host
    return set(map(_plain, ["localhost", socket.gethostname(), listen, *config.admin_hosts]))


def known_host(request: Request, names: set[str]) -> bool:
    """A web page can point its own name at this address and then read the answers. It cannot do so with an IP."""
    try:
        (given,) = request.headers.getlist("host")
        host = Address.parse(given, 80).host
    except ValueError:
        return False
    return ip_of(host) is not None or _plain(host) in names


def same_origin(request: Request) -> bool | None:
    """None where the client does not say. SameSite cannot stand in for this: it does not tell ports apart."""
    if (origin := request.headers.get("origin")) is None:
        return None
    try:
        return urlsplit(origin).netloc.lower() == request.headers["host"].lower()
    except ValueError:
        return False


def is_refresh(request: Request) -> bool:
    """Whether a page has sent it by itself, to stay current."""
    return "x-llmgw-live" in request.headers


def path_and_query(request: Request) -> bytes:
    """As the client wrote them."""
    path: bytes = request.scope["raw_path"]
    query: bytes = request.scope["query_string"]
    return path + b"?" + query if query else path


def over_https(request: Request) -> bool:
    """A false claim only makes the claimant's own cookie stricter, so any proxy is believed."""
    return request.headers.get("x-forwarded-proto", request.url.scheme).startswith("https")


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    ip = ip_of(text.strip())
    return getattr(ip, "ipv4_mapped", None) or ip


def client_address(request: Request, config: ServerConfig) -> str:
    """What wrong passwords are counted against. One IPv6 machine has a whole /64 to choose from."""
    address = _ip(request.client.host) if request.client else None
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")).split(",")
    # From the right, since only what the trusted proxies appended can be believed.
    while (
        address
        and forwarded
        and any(address in ipaddress.ip_network(proxy) for proxy in config.admin_proxies)
    ):
        if (before := _ip(forwarded.pop())) is None:
            break
        address = before
    if isinstance(address, ipaddress.IPv6Address) and not address.is_loopback:
        return str(ipaddress.IPv6Network((int(address), 64), strict=False))
    return str(address or "an unknown address")
