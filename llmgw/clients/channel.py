"""gRPC channels to the agent API and between nodes, and what their listeners share."""

from typing import Any

import grpc

from llmgw.proto.peers import PIECE, Peer
from llmgw.security.credentials import Credentials
from llmgw.security.identity import SERVER_NAME, node_tls_name

PING_EVERY_MS = 4000
PING_TIMEOUT_MS = 5000
CONNECT_TIMEOUT_MS = 5000
NO_BANDWIDTH_PROBES = ("grpc.http2.bdp_probe", 0)
"""gRPC follows what it receives with a ping, to size its window. For reports, that doubles the packets."""

_OPTIONS = (
    ("grpc.ssl_target_name_override", SERVER_NAME),
    # Proxy variables are for downloads. Traffic inside the cluster never follows them.
    ("grpc.enable_http_proxy", 0),
    # What a server sends grows with the cluster, as Slurm's users do. A limit would silently freeze it.
    ("grpc.max_receive_message_length", -1),
    # Without pings, a server that froze or lost power would leave a stream waiting for ever.
    ("grpc.keepalive_time_ms", PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", CONNECT_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    # A shared subchannel would carry an earlier channel's reconnection backoff into this one.
    ("grpc.use_local_subchannel_pool", 1),
)
LISTENER_OPTIONS = (
    # By default, a second listener on a taken port would silently share it.
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
    ("grpc.http2.max_ping_strikes", 0),
    NO_BANDWIDTH_PROBES,
)


def _tls(credentials: Credentials, renewing: bool) -> grpc.ChannelCredentials:
    certificate = credentials.renewal if renewing else credentials.certificate
    return grpc.ssl_channel_credentials(
        credentials.authority.read_bytes(), credentials.key.read_bytes(), certificate.read_bytes()
    )


def dial(server: str, credentials: Credentials, *, renewing: bool = False) -> grpc.aio.Channel:
    """Open one for each attempt, so that a renewed certificate is picked up."""
    return grpc.aio.secure_channel(server, _tls(credentials, renewing), (*_OPTIONS, NO_BANDWIDTH_PROBES))


def dial_blocking(server: str, credentials: Credentials) -> grpc.Channel:
    """Files come this way, so it keeps the probes."""
    return grpc.secure_channel(server, _tls(credentials, False), _OPTIONS)


def call_once(server: str, credentials: Credentials, method: str, request: bytes, timeout: float) -> bytes:
    """One call, on a channel of its own. Raises `grpc.RpcError`."""
    with dial_blocking(server, credentials) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        return call(request, timeout=timeout)


def dial_peer(peer: Peer, credentials: Credentials) -> grpc.Channel:
    options = dict(_OPTIONS) | {
        "grpc.ssl_target_name_override": node_tls_name(peer.node),
        "grpc.max_receive_message_length": PIECE,
    }
    return grpc.secure_channel(peer.address, _tls(credentials, False), list(options.items()))


def rotating(credentials: Credentials) -> grpc.ServerCredentials:
    """For a listener, which then shows a renewed certificate with no restart."""
    loaded = credentials.stamp()

    def load() -> grpc.ServerCertificateConfiguration:
        pair = (credentials.key.read_bytes(), credentials.certificate.read_bytes())
        return grpc.ssl_server_certificate_configuration([pair], credentials.authority.read_bytes())

    def if_renewed() -> Any:
        nonlocal loaded
        if (stamp := credentials.stamp()) == loaded:
            return None
        loaded = stamp
        return load()

    return grpc.dynamic_ssl_server_credentials(load(), if_renewed, require_client_authentication=True)
