"""The `gateway` section of `server.yaml`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from llmgw.proto.address import Address, check_host
from llmgw.proto.base import Settings
from llmgw.proto.names import ServerAddress
from llmgw.proto.paths import FilePath
from llmgw.proto.runner import MAX_BODY
from llmgw.proto.units import Duration, Size


class GatewayTls(Settings):
    """A certificate and key that the operator supplies for a listener."""

    certificate: FilePath
    """A PEM file with the certificate and its chain."""
    key: FilePath
    """A PEM file with the key, unencrypted."""


def _tls_word(value: object) -> object:
    if not isinstance(value, str | bool | list):
        return value
    word = str(value).lower()
    # Programs that write YAML 1.1 turn `off` into `false`.
    if word in ("off", "false", "no"):
        return "off"
    if word != "cluster":
        raise ValueError(f"{value!r} is not a choice; write cluster, off, or {TLS_FILES}")
    return word


TLS_FILES = "{certificate: FILE, key: FILE}"
Tls = Annotated[
    Annotated[Literal["cluster", "off"], Tag("word")] | Annotated[GatewayTls, Tag("files")],
    # Or a slip in the mapping would also be reported as a wrong word.
    Discriminator(lambda value: "word" if isinstance(value, str) else "files"),
    BeforeValidator(_tls_word),
]


def check_public_host(host: str) -> str:
    """A name or an address for a listener's certificate."""
    name = check_host(host).lower().removesuffix(".")
    if f".{name}".endswith(".llmgw.internal"):
        raise ValueError(f"{host!r} is kept for the cluster's own processes; choose another name")
    return name


def _check_public_url(url: str) -> str:
    """Gives it without the `/v1` that only some clients want."""
    match = re.fullmatch(r"(https?)://([^/]+)((?:/[\w.~-]+)*?)(?:/v1)?/?", url.strip(), re.ASCII)
    if not match:
        raise ValueError("write the address that clients use, such as https://llm.example.org")
    Address.parse(match[2], 1)
    return f"{match[1]}://{match[2]}{match[3]}"


class GatewaySettings(Settings):
    """The `gateway` section of server.yaml."""

    workers: int = Field(1, ge=1, le=64)
    """How many processes share the port. Each uses one core, and one that dies is replaced."""
    servers: list[ServerAddress] = Field(default_factory=list)
    """The servers that the gateway takes routes from and reports to, tried in turn. Default: this machine's."""
    tls: Tls | None = None
    """`cluster` serves HTTPS with a certificate from the cluster's authority, `off` serves plain HTTP, and a
    mapping names your own files. You must set it if `listen` is not loopback."""
    hosts: list[Annotated[str, AfterValidator(check_public_host)]] = Field(
        default_factory=list, max_length=100
    )
    """More names and addresses for the certificate of `tls: cluster`, which already has the machine's own.
    Wildcards and names under `llmgw.internal` are not issued."""
    public_url: Annotated[str, AfterValidator(_check_public_url)] | None = None
    """The address that the home page gives to users, such as `https://llm.example.org`. Set it if a proxy or a load
    balancer stands before the gateway. Default: the port of `listen`, on a name that its certificate has."""
    cors_origins: list[str] = Field(default_factory=list)
    """The origins whose web pages may call the gateway, such as `https://app.example.org`, or `*`."""
    max_body: Size = MAX_BODY
    """The largest request body. A replica takes at most 1 GiB."""
    routing: Literal["prefix", "least_loaded", "round_robin"] = "prefix"
    """How a replica is chosen. `prefix` takes the one that last saw the start of this prompt, unless it is much
    busier than the others. `least_loaded` takes the one with the fewest open requests."""
    client_timeout: Duration = Field(30.0, gt=0)
    """How long a client may take over a request's headers, and over each piece of its body."""
    connect_timeout: Duration = Field(3.0, gt=0)
    """How long a connection to a replica or an endpoint may take."""
    first_token_timeout: Duration = Field(600.0, gt=0)
    """How long the first token may take. An answer that is not streamed must be whole within this time."""
    idle_timeout: Duration = Field(120.0, gt=0)
    """The longest pause between a stream's events. Comments and pings do not count as events."""
    queue_size: int = Field(1000, ge=0)
    """How many requests may wait for each model. Beyond that, the key with the most waiting gets 429."""
    queue_timeout: Duration = Field(120.0, gt=0)
    """How long a request waits while every replica is full, before it gets 503."""
    wake_timeout: Duration = Field(300.0, gt=0)
    """How long a request waits for a model that starts from zero replicas, before it gets 503."""
    finish_streams: Duration = 600.0
    """How long open requests may run after SIGTERM or a restart. SIGINT ends them at once."""
