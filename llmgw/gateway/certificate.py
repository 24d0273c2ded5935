"""The certificate that the gateway, or the admin listener, shows its clients."""

import asyncio
import logging
import ssl
import time
from collections.abc import Sequence
from pathlib import Path

import grpc
from cryptography import x509

from llmgw.clients.channel import dial
from llmgw.config.gateway import GatewayTls
from llmgw.config.server import ServerConfig
from llmgw.proto import agent_api
from llmgw.security import listeners
from llmgw.security.credentials import Credentials
from llmgw.util.errors import BadInput
from llmgw.util.files import write_atomic

log = logging.getLogger(__name__)

LOOK_EVERY = 1.0
WHILE_CLOCKS_DIFFER = 60.0


def issued_files(gateway_dir: Path) -> GatewayTls:
    """What `server issue-gateway` writes for `tls: cluster`."""
    credentials = Credentials(gateway_dir / "pki")
    return GatewayTls(certificate=credentials.folder / "listener.crt", key=credentials.key)


def gateway_files(config: ServerConfig) -> GatewayTls | None:
    """None for plain HTTP."""
    if config.gateway.tls != "cluster":
        return config.gateway.tls if isinstance(config.gateway.tls, GatewayTls) else None
    if config.gateway_pem.exists():
        return GatewayTls(certificate=config.gateway_pem, key=config.gateway_pem)
    if (issued := issued_files(config.gateway_dir)).certificate.exists():
        return issued
    raise BadInput(
        f"`gateway.tls` is cluster, but {config.state_dir} holds no certificate for clients. On a server, run "
        "`llmgw server init`. For another machine, write its folder again with `llmgw server issue-gateway`"
    )


def admin_files(config: ServerConfig) -> GatewayTls | None:
    if config.admin_tls == "cluster":
        return GatewayTls(certificate=config.admin_pem, key=config.admin_pem)
    return config.admin_tls if isinstance(config.admin_tls, GatewayTls) else None


class Certificate:
    """Keeps a listener's TLS context in step with its files, so that a renewal needs no restart. Call it for one."""

    def __init__(self, files: GatewayTls, setting: str = "gateway.tls") -> None:
        self._files = files
        self._setting = setting
        self._next_look = 0.0
        self._seen: list[tuple[int, int]] = []
        self._load()

    def __call__(self) -> ssl.SSLContext:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + LOOK_EVERY
            try:
                self._load()
            except BadInput as error:
                log.warning("keeping the old certificate: %s", error)
        return self._context

    def _load(self) -> None:
        certificate, key = self._files.certificate, self._files.key
        try:
            stamp = [(status.st_ino, status.st_ctime_ns) for status in (certificate.stat(), key.stat())]
            if stamp != self._seen:
                self._seen = stamp
                context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
                context.set_alpn_protocols(["http/1.1"])
                # With a password, OpenSSL does not ask for one on the terminal.
                context.load_cert_chain(certificate, key, password="")
                self._context = context
        except OSError as error:
            cause = "they do not match, or are not PEM" if isinstance(error, ssl.SSLError) else error.strerror
            raise BadInput(
                f"cannot use {certificate} and {key}: {cause}. `{self._setting}` in server.yaml needs a "
                "certificate and its unencrypted key, which the listener's user can read"
            ) from None


async def keep_issued_renewed(file: Path, servers: Sequence[str], credentials: Credentials) -> None:
    """Runs for ever. The server renews the names that the certificate has, so a gateway cannot choose them."""
    failures = 0
    while True:
        try:
            if not await _renew_issued(file, servers[failures % len(servers)], credentials):
                await asyncio.sleep(WHILE_CLOCKS_DIFFER)
            failures = 0
        except (grpc.aio.AioRpcError, OSError, ValueError) as error:
            if failures % 60 == 0:
                cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                log.warning("cannot renew the certificate for clients yet: %s", cause)
            failures += 1
        await asyncio.sleep(min(LOOK_EVERY + failures, 10))


async def _renew_issued(file: Path, server: str, credentials: Credentials) -> bool:
    """False if the new one is due as well, because this clock or the server's is wrong."""
    present = await asyncio.to_thread(file.read_bytes)
    if not listeners.is_due(x509.load_pem_x509_certificate(present), time.time()):
        return True
    async with dial(server, credentials) as channel:
        renew: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(agent_api.RENEW_LISTENER)
        offered = await renew(present, timeout=10)
    old, new = map(x509.load_pem_x509_certificate, (present, offered))
    usable = not listeners.is_due(new, time.time())
    if usable or new.not_valid_after_utc > old.not_valid_after_utc:
        await asyncio.to_thread(write_atomic, file, offered, 0o644)
        log.info("renewed the certificate for clients")
    return usable
