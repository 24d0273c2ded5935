"""The gateway's address as a user must type it."""

import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from cryptography import x509

from llmgw.config.gateway import GatewayTls
from llmgw.config.server import ServerConfig
from llmgw.proto.address import Address
from llmgw.security import listeners


class GatewayAddress(NamedTuple):
    """Where clients find the gateway, and what they need in order to reach it."""

    url: str
    """Without `/v1`."""
    needs_authority: bool
    """Its certificate is the cluster's own, which no client trusts by itself."""
    is_local: bool
    """Only the server's own machine can reach it."""


def find(config: ServerConfig, browser_host: str) -> GatewayAddress:
    """`browser_host` is the name by which the user has reached the dashboard. It reads a file."""
    listen, settings = Address.parse(config.listen), config.gateway
    if settings.public_url:
        parts = urlsplit(settings.public_url)
        # Any other address is a proxy's, which has a certificate of its own.
        direct = parts.hostname in settings.hosts or (parts.port or 443) == listen.port
        own_certificate = settings.tls == "cluster" and parts.scheme == "https" and direct
        return GatewayAddress(settings.public_url, own_certificate, False)
    hosts, names = _hosts(config, browser_host), _certified_names(config)
    hosts = [host for host in hosts if _covers(names, host)] or [n for n in names if "*" not in n] or hosts
    url = f"{'https' if config.gateway_is_https else 'http'}://{Address(hosts[0], listen.port)}"
    return GatewayAddress(url, settings.tls == "cluster", listen.is_loopback)


def _hosts(config: ServerConfig, browser_host: str) -> list[str]:
    """Best first."""
    listen = Address.parse(config.listen)
    if listen.is_loopback:
        return [listen.host, "localhost"]
    hosts = list(config.gateway.hosts)
    if not listen.is_wildcard:
        hosts.append(listen.host)
    # Through a tunnel or a proxy, the browser's name for this server leads elsewhere.
    if browser_host and not Address(browser_host, 1).is_loopback and not config.admin_proxies:
        hosts.append(browser_host)
    if config.advertise:
        hosts.append(Address.parse(config.advertise, 1).host)
    return [*hosts, socket.gethostname()]


def _certified_names(config: ServerConfig) -> list[str]:
    """Empty where they cannot be known."""
    if not config.gateway_is_https:
        return []
    tls = config.gateway.tls
    file = tls.certificate if isinstance(tls, GatewayTls) else config.gateway_pem
    try:
        names = listeners.names_in(x509.load_pem_x509_certificate(file.read_bytes()))
    except (OSError, ValueError, x509.ExtensionNotFound):
        return []
    return [str(name.value).lower() for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


def _covers(names: list[str], host: str) -> bool:
    return host.lower() in names or f"*.{host.lower().partition('.')[2]}" in names
