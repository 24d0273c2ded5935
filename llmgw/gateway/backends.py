"""The places that a request can go, and the choice among them."""

import asyncio
import functools
import logging
import ssl
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import quote, urlsplit

from llmgw.gateway.apis import Api
from llmgw.gateway.prefixes import tag_of
from llmgw.gateway.shared import hash_of
from llmgw.proto.address import Address
from llmgw.proto.routes import EndpointBackend, ReplicaBackend
from llmgw.proto.runner import REPLICA_HEADER
from llmgw.relay.client import Pool, Tls
from llmgw.security.identity import node_tls_name

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False, repr=False)
class Backend:
    """A replica or an endpoint that requests can go to, with its connections, its load and its health.

    It lives for as long as tables list it, so these outlast each table.
    """

    name: str
    pool: Pool
    checks: Pool
    """For an endpoint's checks. It keeps no connection, since an idle one can hold a thread of the server."""
    _: KW_ONLY
    is_replica: bool
    base: bytes = b"/v1"
    model: str | None = None
    engine: str = ""
    slots: int = 0
    adapters: tuple[str, ...] = ()
    url: str = ""
    version: str = ""
    context: int | None = None
    no_tools: str = ""
    no_seed: str = ""

    header: tuple[bytes, bytes] = field(init=False)
    header_line: bytes = field(init=False)
    hash: int = field(init=False)
    tag: int = field(init=False)

    keeps_instructions: dict[str, bool] = field(default_factory=dict)
    """By model, whether its template shows late instructions, once `template_probe` has found out."""
    template_probes: dict[str, tuple[asyncio.Task[None], float]] = field(default_factory=dict)
    """By model, the one that is under way, and until when requests wait for it."""
    down: bool = False
    why_down: str = ""
    failed_check: str = ""
    """What the last check of an endpoint found. It shows in the status, and keeps no request away."""
    served_at: float = float("-inf")
    doubt: tuple[str, Api, str] | None = None
    """The model and the API of a request that it failed since, and how. The fault may be the request's."""
    counts: memoryview = field(init=False)
    """Each worker's count of its requests, in the shared memory. It is looked up again after `counts_until`."""
    counts_until: float = float("-inf")
    unanswered: int = 0
    """Requests whose answer has not begun. None has since `unanswered_since`."""
    unanswered_since: float = 0.0
    last_turn: int = 0

    def __post_init__(self) -> None:
        self.hash = hash_of(f"{self.name} {self.url}")
        self.tag = tag_of(self.hash)
        self.name = quote(self.name, safe=":/@[]#")
        self.header = (REPLICA_HEADER.encode(), self.name.encode())
        self.header_line = b"%b: %b\r\n" % self.header

    @property
    def trouble(self) -> str:
        return self.why_down if self.down else self.failed_check

    def served(self, now: float) -> None:
        self.served_at, self.failed_check, self.doubt = now, "", None

    def failed(self, why: str) -> None:
        """Leaves it out of the choice until `answered`."""
        if not self.down:
            log.warning("backend %s takes no requests: %s", self.name, why)
        self.down, self.why_down = True, why

    def answered(self) -> None:
        if self.down:
            log.info("backend %s takes requests again", self.name)
        self.down = False


def for_replica(entry: ReplicaBackend, context: Callable[[], ssl.SSLContext], timeout: float) -> Backend:
    if not 0 < entry.port < 65536:
        raise ValueError(f"{entry.port} is not a port")
    pool = Pool(
        Address(entry.host, entry.port),
        tls=Tls(context, node_tls_name(entry.node)),
        headers={REPLICA_HEADER: entry.id},
        connect_timeout=timeout,
    )
    return Backend(
        entry.id,
        pool,
        pool,
        is_replica=True,
        engine=entry.engine,
        slots=entry.slots,
        adapters=entry.adapters,
        version=entry.version,
        context=entry.context,
        no_tools=entry.no_tools,
        no_seed=entry.no_seed,
    )


def for_endpoint(entry: EndpointBackend, timeout: float) -> Backend:
    url = urlsplit(entry.url)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("its URL must start with http:// or https:// and a host")
    host = url.hostname.encode("idna").decode()
    secure = url.scheme == "https"
    address = Address(host, url.port or (443 if secure else 80))
    # Without accept-encoding a server may compress, and events could not be told apart.
    headers = {"host": str(address) if url.port else str(address).rpartition(":")[0]}
    headers |= {"accept-encoding": "identity", "user-agent": "llmgw"}
    if entry.api_key:
        headers["authorization"] = f"Bearer {entry.api_key}"
    # It may be far away, where a handshake is mostly a wait.
    tls = Tls(_public_context, host, handshakes=32) if secure else None
    pool = Pool(address, tls=tls, headers=headers, connect_timeout=timeout)
    checks = Pool(
        address, tls=tls, headers=headers | {"connection": "close"}, connect_timeout=timeout, keep_idle=0
    )
    base = quote(url.path.rstrip("/"), safe="/%:@!$&'()*+,;=")
    return Backend(
        entry.id,
        pool,
        checks,
        is_replica=False,
        base=base.encode(),
        model=entry.model,
        slots=entry.slots,
        url=entry.url,
    )


@functools.cache
def _public_context() -> ssl.SSLContext:
    return ssl.create_default_context()
