"""The Temporal behind the agent API: the embedded one, or the cluster that `server.yaml` names."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from llmgw.config.server import EMBEDDED_NAMESPACE
from llmgw.config.services import TemporalSettings, TemporalTls
from llmgw.proto.address import Address
from llmgw.proto.agent_api import MAX_MESSAGE
from llmgw.util.errors import BadInput
from llmgw.util.files import explain

_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", MAX_MESSAGE))
_EMBEDDED = (
    ("grpc.default_authority", "localhost"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
)
_REMOTE = (
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Temporal hangs up on a client that pings more often than every 10 s.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.use_local_subchannel_pool", 1),
)


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise BadInput(f"`temporal.tls` in server.yaml: {explain(error, path)}") from None


def read_tls(tls: TemporalTls) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The authority, the key and the certificate. gRPC would take wrong ones, and then only fail to connect."""
    ca, key, cert = _read(tls.ca), _read(tls.key), _read(tls.cert)
    what = ""
    try:
        if ca is not None:
            what = f"{tls.ca} is not a PEM certificate"
            x509.load_pem_x509_certificates(ca)
        if cert is not None and key is not None:
            what = f"{tls.cert} is not a PEM certificate"
            public = x509.load_pem_x509_certificate(cert).public_key()
            what = f"{tls.key} is not the PEM key of {tls.cert}, or has a passphrase"
            if load_pem_private_key(key, None).public_key() != public:
                raise ValueError
    except (ValueError, TypeError):
        raise BadInput(f"`temporal.tls` in server.yaml: {what}") from None
    if ca is None and (trusted := ssl.get_default_verify_paths().cafile):
        ca = _read(Path(trusted))
    return ca, key, cert


@dataclass(frozen=True)
class Upstream:
    """Says where Temporal is, and opens channels to it."""

    settings: TemporalSettings | None = None
    socket: str = ""
    """The embedded Temporal's, where there are no settings."""

    @property
    def namespace(self) -> str:
        return self.settings.namespace if self.settings else EMBEDDED_NAMESPACE

    @property
    def headers(self) -> tuple[tuple[str, str], ...]:
        if self.settings is None:
            return ()
        key = (("authorization", f"Bearer {self.settings.api_key}"),) if self.settings.api_key else ()
        # Temporal Cloud's regional addresses route by it.
        return (("temporal-namespace", self.namespace), *key)

    def identity(self) -> object:
        """Changes when the files are renewed. Raises if they are not fit to use."""
        return read_tls(tls) if self.settings and (tls := self.settings.secured_by) else None

    def dial(self) -> grpc.aio.Channel:
        if self.settings is None:
            return grpc.aio.insecure_channel(f"unix:{self.socket}", (*_OPTIONS, *_EMBEDDED))
        # With the scheme, a host that is called `unix` is still a host.
        target, tls = f"dns:///{Address.parse(self.settings.address)}", self.settings.secured_by
        if tls is None:
            return grpc.aio.insecure_channel(target, (*_OPTIONS, *_REMOTE))
        named = (("grpc.ssl_target_name_override", tls.server_name),) if tls.server_name else ()
        credentials = grpc.ssl_channel_credentials(*read_tls(tls))
        return grpc.aio.secure_channel(target, credentials, (*_OPTIONS, *_REMOTE, *named))
