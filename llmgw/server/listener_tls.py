"""The certificates of this machine's gateway and admin listener, where `server.yaml` says `cluster`."""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from cryptography import x509

from llmgw.config.server import ServerConfig
from llmgw.host.network import interface_addresses
from llmgw.proto.address import Address
from llmgw.security import keys, listeners
from llmgw.security.authority import Authority
from llmgw.util.errors import LlmgwError
from llmgw.util.files import explain, private_dir, write_atomic


@cache
def _own_names() -> list[str]:
    """Cached, since the full name may come from a slow resolver."""
    name = socket.gethostname()
    return [name, name.partition(".")[0], socket.getfqdn(name)]


def _machine_hosts(config: ServerConfig) -> list[str]:
    advertised = [Address.parse(config.advertise, 1).host] if config.advertise else []
    addresses = [address for each in interface_addresses().values() for address in each]
    return [*_own_names(), *advertised, *listeners.LOOPBACK, *addresses]


def renew(config: ServerConfig, authority: Authority, *, keep_names: bool = False) -> None:
    """Issues those that are missing, due or short of a name.

    A running server sets `keep_names`: a gateway that restarted may have read a newer `server.yaml` than it has.
    """
    for file, tls, listen, hosts in (
        (config.gateway_pem, config.gateway.tls, config.listen, config.gateway.hosts),
        (config.admin_pem, config.admin_tls, config.admin_listen, config.admin_hosts),
    ):
        if tls == "cluster" or (keep_names and file.exists()):
            names = listeners.as_names([*hosts, Address.parse(listen).host, *_machine_hosts(config)])
            try:
                _renew(file, names, authority, config.timings.certificate_life, keep_names)
            except OSError as error:
                raise explain(error, file) from None


def _renew(
    file: Path, names: Sequence[x509.GeneralName], authority: Authority, life: float, keep_names: bool
) -> None:
    with suppress(FileNotFoundError, ValueError, x509.ExtensionNotFound):
        content = file.read_bytes()
        present = x509.load_pem_x509_certificate(content)
        if keep_names:
            names = list(dict.fromkeys([*listeners.names_in(present), *names]))
        if (
            set(names) == set(listeners.names_in(present))
            and not listeners.is_due(present, time.time())
            and authority.has_signed(present)
            and keys.load_key(content).public_key() == present.public_key()
        ):
            return
    key = keys.new_key()
    private_dir(file.parent)
    # One file, so that no reader finds a new key beside the old certificate.
    write_atomic(
        file, key + authority.issue_for_listener(names, keys.load_key(key).public_key(), life).encode()
    )


def renew_if_server(config: ServerConfig) -> None:
    """For a gateway that starts. One on a machine with no server renews through a server instead."""
    folder = config.state_dir / "authority"
    if config.gateway.tls == "cluster" and (folder / "ca.pem").exists():
        try:
            renew(config, Authority(folder))
        except LlmgwError:
            # A full disk must not keep the gateway from starting with the certificate that it has.
            if not config.gateway_pem.exists():
                raise
