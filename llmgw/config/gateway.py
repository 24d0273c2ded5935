"""The `gateway` section of `server.yaml`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from llmgw.proto.address import check_host
from llmgw.proto.base import Settings
from llmgw.proto.names import ServerAddress
from llmgw.proto.paths import FilePath
from llmgw.proto.runner import MAX_BODY
from llmgw.proto.units import Duration, Size


class GatewayTls(Settings):
    certificate: FilePath
    """PEM, with its chain."""
    key: FilePath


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


class GatewaySettings(Settings):
    workers: int = Field(1, ge=1, le=64)
    servers: list[ServerAddress] = Field(default_factory=list)
    """The servers that it takes routes from and reports to, tried in turn. Default: this machine's."""
    tls: Tls | None = None
    """Must be stated where `listen` is not loopback."""
    hosts: list[Annotated[str, AfterValidator(check_public_host)]] = Field(
        default_factory=list, max_length=100
    )
    """More names and addresses for the certificate of `tls: cluster`."""
    cors_origins: list[str] = Field(default_factory=list)
    """Such as https://app.example.org, or `*`."""
    max_body: Size = MAX_BODY
    routing: Literal["prefix", "least_loaded", "round_robin"] = "prefix"
    client_timeout: Duration = Field(30.0, gt=0)
    """For a request's whole head, and for each piece of its body."""
    connect_timeout: Duration = Field(3.0, gt=0)
    first_token_timeout: Duration = Field(600.0, gt=0)
    idle_timeout: Duration = Field(120.0, gt=0)
    """Between the pieces of an answer."""
    queue_size: int = Field(1000, ge=0)
    """For each model."""
    queue_timeout: Duration = Field(120.0, gt=0)
    wake_timeout: Duration = Field(300.0, gt=0)
    """How long a request waits for a model that has no replica yet."""
    finish_streams: Duration = 600.0
    """How long open requests may run after a stop or a restart."""
