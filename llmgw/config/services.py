"""The PostgreSQL and the Temporal that `server.yaml` may name in place of the embedded ones."""

import re
from typing import Annotated, Self
from urllib.parse import quote, unquote

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from llmgw.proto.address import Address
from llmgw.proto.base import Settings
from llmgw.proto.paths import FilePath

TEMPORAL_PORT = 7233
HTTP_URL = r"^https?://[!-~]+$"
HIDDEN = PlainSerializer(lambda _: "***", when_used="json")
"""For a secret, which no dump of the settings may show."""

# Stricter than libpq, which would take the rest of a password with a bare @ or / for a host, and print it.
_HOST = r"(?:\[[0-9A-Fa-f:.]+\]|[\w.%-]*)(?::[0-9]{1,5})?"
_URL = re.compile(
    rf"postgres(?:ql)?://(?:(?P<user>[^:@/]*)(?::[^@/]*)?@)?(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@/?]*)?)"
    r"(?:\?[a-z_]+=[^&=@]*(?:&[a-z_]+=[^&=@]*)*)?"
)


def _check_url(url: str) -> str:
    url = re.sub(r"^postgresql\+\w+://", "postgresql://", url.strip())
    if not _URL.fullmatch(url) or re.search(r"%(?![0-9A-Fa-f]{2})|%00|\s", url) or not url.isprintable():
        raise ValueError(
            "write a URL such as postgresql://HOST:5432/DATABASE, with any USER:PASSWORD@ before the host. "
            "In a password, write @ as %40, / as %2F, % as %25 and a space as %20. For SQLite, leave the key out"
        )
    return url


def without_secrets(url: str) -> str:
    """Also without the parameters, since some of those are passwords."""
    match = _URL.fullmatch(url)
    if match is None:
        return "postgresql://"
    return f"postgresql://{match['user'] + '@' if match['user'] else ''}{match['place']}"


def passwords_in(url: str) -> list[str]:
    """Each as it is written, and as it is meant."""
    written = re.findall(r"://[^:@/]*:([^@/]+)@", url) + re.findall(r"password=([^&]+)", url)
    return [*written, *map(unquote, written)]


def split_password(url: str) -> tuple[str, str | None]:
    """The URL with no password of any kind, and the role's. Parameters such as `sslmode` stay."""
    match = _URL.fullmatch(url)
    assert match is not None
    given = dict(pair.split("=") for pair in url[match.end("place") + 1 :].split("&") if pair)
    inline = re.match(r"[a-z]+://[^:@/]*:([^@/]+)@", url)
    password = given.get("password") or (inline and inline[1])
    kept = "&".join(f"{name}={value}" for name, value in given.items() if not name.endswith("password"))
    return without_secrets(url) + (f"?{kept}" if kept else ""), unquote(password) if password else None


def with_password(url: str, password: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}password={quote(password, safe='')}"


StoreUrl = Annotated[str, AfterValidator(_check_url), PlainSerializer(without_secrets, when_used="json")]


class TemporalTls(Settings):
    """The files with which the server reaches a site's own Temporal over TLS."""

    ca: FilePath | None = None
    """The authority that signed Temporal's certificate. Default: this machine's trusted authorities."""
    cert: FilePath | None = None
    """llmgw's client certificate. Renewed files are taken up within 5 seconds."""
    key: FilePath | None = None
    """The key of `cert`."""
    server_name: str | None = Field(None, pattern=r"^[A-Za-z0-9_.-]{1,253}$")
    """The name in Temporal's certificate. Default: the host in `address`."""

    @model_validator(mode="after")
    def _whole_pair(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate needs both `cert` and `key`")
        return self


def _address(text: str) -> str:
    address = Address.parse(text, TEMPORAL_PORT) if "://" not in text else None
    if address is None or address.is_wildcard:
        raise ValueError("write host:port, such as temporal.example:7233; `tls: true` turns TLS on")
    return str(address)


class TemporalSettings(Settings):
    """How to reach a site's own Temporal."""

    address: Annotated[str, AfterValidator(_address)]
    """The `host[:port]` of Temporal's frontend."""
    namespace: str = Field("llmgw", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,254}$")
    """A namespace that exists, and serves this cluster alone."""
    tls: bool | TemporalTls | None = None
    """Whether to use TLS, or the files for it. Default: on with an `api_key`, else off."""
    api_key: (
        Annotated[
            str,
            BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value),
            Field(pattern=r"^[!-~]+$", max_length=8000),
            HIDDEN,
        ]
        | None
    ) = Field(None, repr=False)
    """A key that is sent as a bearer token."""
    ui: str | None = Field(None, pattern=HTTP_URL)
    """The URL of Temporal's web UI, to which `/temporal` and the dashboard's links lead."""

    @model_validator(mode="after")
    def _key_stays_secret(self) -> Self:
        if self.api_key and self.tls is False and not Address.parse(self.address).is_loopback:
            raise ValueError(
                "with `tls: false` the key would cross the network in the clear; leave `tls` out"
            )
        return self

    @property
    def secured_by(self) -> TemporalTls | None:
        if isinstance(self.tls, TemporalTls):
            return self.tls
        return TemporalTls() if (bool(self.api_key) if self.tls is None else self.tls) else None
