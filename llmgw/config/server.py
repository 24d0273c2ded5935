"""`server.yaml`. A relative path in it is relative to the file."""

import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import quote

from pydantic import AfterValidator, Field, model_validator

from llmgw.config.gateway import TLS_FILES, GatewaySettings, Tls
from llmgw.config.health import HealthSettings
from llmgw.config.request_log import RequestLogSettings
from llmgw.config.services import HTTP_URL, StoreUrl, TemporalSettings, passwords_in
from llmgw.config.sso import SsoSettings
from llmgw.proto.address import AGENT_API_PORT, Address
from llmgw.proto.base import Settings
from llmgw.proto.facility import FacilitySettings
from llmgw.proto.names import BUILDS, EngineName, Host
from llmgw.proto.paths import FilePath
from llmgw.proto.units import Duration
from llmgw.util.errors import BadInput

EMBEDDED_NAMESPACE = "default"


Listen = Annotated[str, AfterValidator(lambda text: str(Address.parse(text)))]
Network = Annotated[str, AfterValidator(lambda text: str(ip_network(text, strict=False)))]
Period = Annotated[Duration, Field(gt=0)]


class EngineSettings(Settings):
    """Which version and build of an engine the nodes install."""

    version: str | None = Field(None, pattern=r"^[0-9A-Za-z][0-9A-Za-z.+]{0,39}$")
    """The version for the whole cluster. Default: the one that this release of llmgw is tested with."""
    build: str = "auto"
    """The build for the whole cluster. `auto` takes the first that a node can run, and `none` installs nothing."""
    by_gpu_class: dict[Annotated[str, AfterValidator(str.lower)], str] = Field(default_factory=dict)
    """A version, a build or `none` for each class of GPU, such as `{v100: none, a100: cu129}`."""


def _check_builds(engines: dict[str, EngineSettings]) -> dict[str, EngineSettings]:
    for engine, settings in engines.items():
        builds = ", ".join(BUILDS[engine])
        if settings.build not in BUILDS[engine]:
            raise ValueError(f"{engine}.build is {settings.build!r}; choose {builds}")
        for name, override in settings.by_gpu_class.items():
            if override not in BUILDS[engine] and not re.fullmatch(r"[0-9][0-9A-Za-z.+]{0,39}", override):
                raise ValueError(
                    f"{engine}.by_gpu_class.{name} is {override!r}; write a version, or choose {builds}"
                )
    return engines


def _check_advertised(text: str) -> str:
    if Address.parse(text, AGENT_API_PORT).is_wildcard:
        raise ValueError(f"{text!r} cannot be dialled; write this machine's name or address")
    return text.strip()


def _check_receiver(url: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]{1,32}://\S{0,2000}", url.strip()):
        raise ValueError("write an Apprise URL with no spaces, such as json://HOST/PATH")
    return url.strip()


class Timings(Settings):
    """How long the server waits for things, where a site needs other times than the defaults."""

    unreachable_after: Period = 10.0
    """How long a node may be silent before it gets no new replica."""
    lost_after: Period = 60.0
    """How long a node may be silent before it counts as `lost`."""
    join: Period = 120.0
    """How long `node add` waits for the new agent's first report."""
    upgrade_trial: Period = 120.0
    """How long a node waits to be told to keep a new release, before it rolls itself back."""
    upgrade_settle: Period = 10.0
    """How long a new release's agent must report before it is kept. It must be less than `upgrade_trial`."""
    certificate_life: Period = 30 * 86400.0
    """How long the cluster's certificates last. They are renewed half way, with no restart."""
    engine_load: Period = 1800.0
    """How long an engine may take from its start to its first healthy answer, compiling kernels included."""
    engine_stall: Period = 300.0
    """How long an engine may owe an answer and compute nothing before it is restarted. A long prompt or queue does
    not count as a hang."""
    engine_backoff: Period = 1.0
    """The wait before a crashed engine's first restart. It doubles with each crash in a row."""
    replica_retry: Period = 60.0
    """The wait before a failed replica is replaced. It doubles with each failure in a row, up to 30 minutes."""
    finish_streams: Period = 600.0
    """How long a stopping replica may take over the requests that it has open."""

    @model_validator(mode="after")
    def _trial_can_succeed(self) -> Self:
        if self.upgrade_settle >= self.upgrade_trial:
            raise ValueError(
                "`upgrade_settle` must be shorter than `upgrade_trial`, or no release is ever kept"
            )
        return self


class ServerConfig(Settings):
    """The contents of server.yaml."""

    state_dir: FilePath = Path("/var/lib/llmgw")
    """The folder for the store, the certificate authority and the admin token."""
    cache_dir: FilePath | None = None
    """The download cache. `LLMGW_CACHE` wins over it. Default: `/var/cache/llmgw` for root, else `llmgw` in
    `XDG_CACHE_HOME` or `~/.cache`."""
    listen: Listen = "0.0.0.0:8080"
    """The address at which the gateway takes clients' requests."""
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    """The gateway's TLS, limits and timeouts."""
    admin_listen: Listen = "127.0.0.1:9090"
    """The address of the admin API, the dashboard, `/metrics` and Temporal's web UI."""
    admin_tls: Tls | None = None
    """TLS for `admin_listen`, written like `gateway.tls`. You must set it if that address is not loopback."""
    admin_remote: bool = False
    """Allows `admin_tls: off` on an `admin_listen` that is not loopback."""
    admin_hosts: list[Host] = Field(default_factory=list)
    """More names that a request's `Host` header may hold, besides IP addresses, `localhost`, the machine's host
    name and the name in `admin_listen`. Others get 400, except on `/health` and `/metrics`. The certificate of
    `admin_tls: cluster` has these names too."""
    admin_proxies: list[Network] = Field(default_factory=list)
    """The addresses or networks of reverse proxies whose `X-Forwarded-For` is believed."""
    sso: SsoSettings | None = None
    """Single sign-on through an OpenID Connect issuer."""
    agent_listen: Listen = f"0.0.0.0:{AGENT_API_PORT}"
    """The address of the agent API, which nodes and gateways dial."""
    advertise: Annotated[str, AfterValidator(_check_advertised)] | None = None
    """The `host[:port]` at which other servers and nodes reach this server. Default: `agent_listen`, or this
    machine's address."""
    store: StoreUrl | None = Field(None, repr=False)
    """The libpq URL of a PostgreSQL database. With several hosts (`db1,db2`), the primary is used. In a password,
    write `@` as `%40`, `/` as `%2F` and `%` as `%25`, or leave it out and use `~/.pgpass`. Default: SQLite, in
    `state_dir`."""
    temporal: TemporalSettings | None = None
    """A Temporal cluster of your own. Default: the embedded one."""
    debug_pprof: bool = False
    """Turns on `/debug/pprof`, which gives profiles of up to 300 seconds as folded stacks for flame graph tools."""
    temporal_on_loopback: bool = False
    """Lets the server start where the kernel cannot keep the embedded Temporal private. Every local user can then
    run commands on every node."""
    github: str = Field("https://github.com", pattern=HTTP_URL)
    """Where GitHub's release files are downloaded from. A mirror must keep GitHub's paths, and list vLLM's files at
    `api/v3/repos/vllm-project/vllm/releases/tags/TAG`."""
    package_index: str | None = Field(None, pattern=HTTP_URL)
    """The index for vLLM's and SGLang's wheels. It may hold a user and a password. Default: `UV_DEFAULT_INDEX`,
    else `PIP_INDEX_URL`, else PyPI."""
    pytorch_index: str = Field("https://download.pytorch.org/whl", pattern=HTTP_URL)
    """The index whose `cu129/` has torch, torchvision, torchaudio and torchcodec for vLLM's `cu129` build."""
    drain_grace: Duration = 600.0
    """The `--grace` of drains, holds and lends that give none. Default: not set, so a drain waits for a replica
    with nowhere to go, and a lend gives it 10 minutes."""
    facility: FacilitySettings = Field(default_factory=FacilitySettings)
    """Power caps. `llmgw ctl facility budget` sets each domain's cap, and `budgets` can too. `estimates` gives a node's
    idle draw (`base_power`) and each GPU class's draw where the nodes do not say."""
    engines: Annotated[dict[EngineName, EngineSettings], AfterValidator(_check_builds)] = Field(
        default_factory=dict
    )
    """Which version and build of `llamacpp`, `vllm` and `sglang` the nodes get."""
    notify: list[Annotated[str, AfterValidator(_check_receiver)]] = Field(
        default_factory=list, max_length=20, repr=False
    )
    """The [Apprise](https://github.com/caronc/apprise) URLs that are told what needs attention, up to 20."""
    health: HealthSettings = Field(default_factory=HealthSettings)
    """Whether nodes with a sick GPU are repaired without anybody's asking."""
    request_log: RequestLogSettings = Field(default_factory=RequestLogSettings)
    """How long and how many requests are kept in the log."""
    timings: Timings = Field(default_factory=Timings)
    """How long llmgw waits for nodes and engines."""

    @model_validator(mode="after")
    def _admin_stays_local(self) -> Self:
        in_the_clear = self.admin_tls in (None, "off") and not Address.parse(self.admin_listen).is_loopback
        if in_the_clear and not self.admin_remote:
            raise ValueError(
                f"admin_listen is {self.admin_listen}, which other machines can reach, and the admin token "
                "would cross the network in the clear; set `admin_tls: cluster`, or use 127.0.0.1 and an ssh "
                "tunnel. Plain HTTP needs both `admin_tls: off` and `admin_remote: true`"
            )
        return self

    # These two are no validators, so that an earlier release's file still serves for `ctl`, a backup or a restore.
    def check_gateway_tls(self) -> None:
        if self.gateway.tls is None and not Address.parse(self.listen).is_loopback:
            raise BadInput(
                f"the gateway listens on {self.listen}, which other machines can reach, so server.yaml must "
                "state `gateway.tls`. Write one of:\n"
                "  gateway: {tls: cluster}   # HTTPS; clients trust what `llmgw ctl ca` prints\n"
                f"  gateway: {{tls: {TLS_FILES}}}\n"
                "  gateway: {tls: off}       # plain HTTP: keys and prompts cross the network in the clear"
            )

    def check_admin_tls(self) -> None:
        if self.admin_tls is None and not Address.parse(self.admin_listen).is_loopback:
            raise BadInput(
                f"admin_listen is {self.admin_listen}, which other machines can reach, so server.yaml must "
                "state `admin_tls`. Write one of:\n"
                "  admin_tls: cluster   # HTTPS; clients trust what `llmgw ctl ca` prints\n"
                f"  admin_tls: {TLS_FILES}\n"
                "  admin_tls: off       # plain HTTP: tokens and passwords cross the network in the clear"
            )

    @property
    def gateway_is_https(self) -> bool:
        return self.gateway.tls not in (None, "off")

    @property
    def gateway_pem(self) -> Path:
        """The key and the certificate of `gateway.tls: cluster`."""
        return self.state_dir / "listeners" / "gateway.pem"

    @property
    def admin_pem(self) -> Path:
        return self.state_dir / "listeners" / "admin.pem"

    @property
    def authority_certificate(self) -> Path:
        return self.state_dir / "pki" / "ca.crt"

    @property
    def cluster_secret(self) -> Path:
        return self.state_dir / "authority" / "cluster.secret"

    @property
    def server_lock(self) -> Path:
        return self.state_dir / "server.lock"

    @property
    def setup_lock(self) -> Path:
        return self.state_dir / "setup.lock"

    @property
    def admin_token_file(self) -> Path:
        return self.state_dir / "admin.token"

    @property
    def gateway_dir(self) -> Path:
        """All that the gateway may read: its credentials in `pki/`, and its last routing table."""
        return self.state_dir / "gateway"

    @property
    def local_agent_api(self) -> str:
        return str(Address.parse(self.agent_listen).dialable())

    @property
    def holds_secrets(self) -> bool:
        return bool(
            passwords_in(self.store or "")
            or (self.temporal and self.temporal.api_key)
            or self.notify
            or self.sso
        )

    @property
    def namespace(self) -> str:
        return self.temporal.namespace if self.temporal else EMBEDDED_NAMESPACE

    def temporal_link(self, workflow: str | None = None) -> str | None:
        """A workflow's page in Temporal's web UI, or the list of them. None where no UI is known."""
        if not (ui := self.temporal.ui if self.temporal else "/temporal"):
            return None
        page = f"{ui.rstrip('/')}/namespaces/{self.namespace}/workflows"
        return f"{page}/{quote(workflow, safe='')}" if workflow else page
