"""One holder's key and certificates, in a folder of its own."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from llmgw.proto.agent_api import Certificates
from llmgw.util import spares
from llmgw.util.files import private_dir, write_atomic


@dataclass(frozen=True)
class Credentials:
    """Finds and saves one holder's key and certificates, and makes TLS contexts of them."""

    folder: Path

    @property
    def authority(self) -> Path:
        return self.folder / "ca.crt"

    @property
    def certificate(self) -> Path:
        return self.folder / "tls.crt"

    @property
    def renewal(self) -> Path:
        return self.folder / "renewal.crt"

    @property
    def key(self) -> Path:
        return self.folder / "tls.key"

    @property
    def revocations(self) -> Path:
        """A node's only. Its agent writes it, and its runners read it."""
        return self.folder / "revocations.json"

    @property
    def files(self) -> list[Path]:
        return [self.key, self.certificate, self.renewal, self.authority, self.revocations]

    def exist(self) -> bool:
        return all(path.exists() for path in (self.authority, self.certificate, self.key))

    def reserve_space(self) -> None:
        """Lets renewals and revocations be saved while the disk is full."""
        spares.reserve(self.authority, self.certificate, self.renewal, self.revocations)

    def stamp(self) -> tuple[int, int]:
        """Changes when the certificate is replaced. Holders watch it, and load their contexts again."""
        status = self.certificate.stat()
        return status.st_ino, status.st_mtime_ns

    def save(self, certificates: Certificates, key: bytes | None = None) -> None:
        private_dir(self.folder)
        if key is not None:
            write_atomic(self.key, key)
        write_atomic(self.authority, certificates.authority, 0o644)
        write_atomic(self.renewal, certificates.renewal, 0o644)
        # Last, because it moves the stamp.
        write_atomic(self.certificate, certificates.certificate, 0o644)

    def client_context(self) -> ssl.SSLContext:
        return self._context(ssl.PROTOCOL_TLS_CLIENT)

    def server_context(self) -> ssl.SSLContext:
        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        # A resumed session would skip the check of the client's certificate.
        context.num_tickets = 0
        return context

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(self.authority)
        context.load_cert_chain(self.certificate, self.key)
        return context
