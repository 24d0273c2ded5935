"""The `sso` section of `server.yaml`."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from llmgw.config.services import HIDDEN
from llmgw.proto.accounts import Role
from llmgw.proto.address import Address
from llmgw.proto.base import Settings
from llmgw.proto.groups import check_group_name
from llmgw.proto.paths import FilePath
from llmgw.proto.units import Duration

DISCOVERY = "/.well-known/openid-configuration"
GRACE = 86400.0
MAX_AGE = 30 * 86400.0
ANYONE = "*"
GOOGLE = "https://accounts.google.com"

_OPEN_TO_THE_PUBLIC = (
    GOOGLE,
    "https://appleid.apple.com",
    "https://cilogon.org",
    "https://codeberg.org",
    "https://gitlab.com",
    "https://huggingface.co",
    "https://orcid.org",
    # Entra's tenant of personal accounts.
    "https://login.microsoftonline.com/9188040d-6c67-4c5b-b112-36a304b66dad/v2.0",
)


def is_on_loopback(url: str) -> bool:
    return Address(urlsplit(url).hostname or "", 0).is_loopback


def _check_issuer(text: str) -> str:
    url = text.strip().removesuffix(DISCOVERY).rstrip("/")
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[^\s?#]*)?", url, re.ASCII):
        raise ValueError("write the issuer's URL, such as https://id.example.org/realms/main")
    if url.startswith("http:") and not is_on_loopback(url):
        raise ValueError("with http, anyone on the network could pose as the issuer; write https://")
    return url


def _check_reminder(url: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]{1,32}://\S{1,2000}", url) or "{email}" not in url:
        raise ValueError("write an Apprise URL with {email} in it, such as mailtos://HOST?to={email}")
    return url


Issuer = Annotated[str, AfterValidator(_check_issuer)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
IssuersGroup = Annotated[Text, AfterValidator(lambda name: name.removeprefix("/"))]
"""Keycloak writes `/physics` or `physics`, as it is set up. Both are the same group."""


class SsoSettings(Settings):
    """The OpenID Connect issuer through which people sign in, and what its claims mean."""

    issuer: Issuer
    """The issuer's URL. It must be `https`, unless it is on loopback."""
    client_id: Text
    """The name under which llmgw is registered there."""
    client_secret: Annotated[Text, HIDDEN] = Field(repr=False)
    """That client's secret."""
    groups_claim: Text | None = "groups"
    """The claim that lists a person's groups. Dots lead into a nested one, as in `realm_access.roles`. With `null`,
    admins set roles and groups."""
    roles: dict[IssuersGroup, Role] = Field(default_factory=dict)
    """The role for each of the issuer's groups, such as `{hpc-admins: admin}`. The highest counts, and everyone
    else is a `user`."""
    groups: dict[IssuersGroup, Annotated[str, AfterValidator(check_group_name)]] = Field(default_factory=dict)
    """llmgw's group for each of the issuer's groups that has another name there."""
    allowed_groups: list[IssuersGroup] | None = Field(None, min_length=1)
    """Only members of these groups of the issuer, or of those in `roles`, get in. `"*"` stands for anyone. Default:
    anyone gets in, but only members of a group that llmgw knows get a Linux user."""
    scopes: list[Annotated[str, Field(pattern=r"^[!-~]+$")]] | None = None
    """The scopes to ask for besides `openid`. Default: `profile`, `email`, and `groups` and `offline_access` if the
    issuer lists them."""
    consent: bool | None = None
    """Whether to send `prompt=consent` with `offline_access`, without which some issuers give no refresh token.
    Default: yes, except to Microsoft Entra."""
    ca: FilePath | None = None
    """The authority that signed the issuer's certificate. Default: this machine's trusted authorities."""
    check_every: Annotated[Duration, Field(ge=1)] = 3600.0
    """How often the issuer is asked about each person for whom it gave a refresh token."""
    grace: Duration = GRACE
    """How long a person's API keys and Linux user last once the issuer has refused them. At least `check_every`."""
    max_age: Duration = MAX_AGE
    """How long access lasts after the issuer last vouched for a person, if it cannot be asked. At least `grace`."""
    remind: Annotated[Text, AfterValidator(_check_reminder), HIDDEN] | None = Field(None, repr=False)
    """An Apprise URL through which people are told that they must sign in again. `{email}` in it stands for their
    address."""
    former_issuers: list[Issuer] = Field(default_factory=list)
    """Earlier URLs of this issuer, under which each person had the same subject as now."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.groups_claim is None and (
            self.roles or self.groups or self.allowed_groups not in (None, [ANYONE])
        ):
            raise ValueError("`roles`, `groups` and `allowed_groups` need a `groups_claim`")
        if self.issuer in _OPEN_TO_THE_PUBLIC and self.allowed_groups is None:
            raise ValueError(
                f"anyone can get an account at {self.issuer}, so say who may come in with `allowed_groups`. "
                "For a Google Workspace, write `groups_claim: hd` and `allowed_groups: [YOUR_DOMAIN]`"
            )
        if not self.check_every <= self.grace <= self.max_age:
            raise ValueError(
                "`grace` must be at least `check_every`, and at most `max_age`; by default it is 1d"
            )
        return self

    @property
    def issuers(self) -> list[str]:
        """Every URL under which this issuer's subjects may be stored, the present one first."""
        return [self.issuer, *self.former_issuers]
