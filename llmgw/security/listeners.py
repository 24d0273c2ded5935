"""The names and the dates of a certificate that the cluster issues for the gateway's or the admin port."""

from collections.abc import Iterable
from contextlib import suppress

from cryptography import x509

from llmgw.config.gateway import check_public_host
from llmgw.proto.address import ip_of
from llmgw.security import keys

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def as_names(hosts: Iterable[str]) -> list[x509.GeneralName]:
    """Leaves out what no client can call, and the names by which the cluster's own processes know each other."""
    names: list[x509.GeneralName] = []
    for host in hosts:
        if ip := ip_of(host.partition("%")[0]):
            if not ip.is_unspecified:
                names.append(x509.IPAddress(ip))
        else:
            with suppress(ValueError):
                names.append(x509.DNSName(check_public_host(host)))
    return list(dict.fromkeys(names))


def names_in(certificate: x509.Certificate) -> list[x509.GeneralName]:
    return list(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def is_due(certificate: x509.Certificate, now: float) -> bool:
    return keys.is_due(keys.issued_at(certificate), certificate.not_valid_after_utc.timestamp(), now)
