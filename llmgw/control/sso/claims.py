"""What an issuer's claims say about a person. All of this is pure."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmgw.config.sso import ANYONE, SsoSettings
from llmgw.proto.accounts import AccountChange, Role, check_login, highest

Claims = Mapping[str, Any]
_LOGIN_CLAIMS = ("preferred_username", "email", "name")
_LONGEST_STEM = 26
"""Of a login's 32 characters, the rest is left for a number."""


@dataclass(frozen=True)
class Person:
    """Someone whose claims have been verified."""

    claims: Claims
    groups: frozenset[str] | None
    """As the issuer names them. None if it has not said, which is not the same as none."""

    @property
    def subject(self) -> str:
        return str(self.claims["sub"])


def _claim(claims: Claims, path: str) -> Any:
    """A claim's own name may hold dots, as a URL does."""
    if path in claims:
        return claims[path]
    for name, inner in claims.items():
        if path.startswith(f"{name}.") and isinstance(inner, dict):
            return _claim(inner, path.removeprefix(f"{name}."))
    return None


def groups_in(claims: Claims, settings: SsoSettings) -> frozenset[str] | None:
    """None if the claim is absent. A text is one group, since a name may hold spaces and commas."""
    if settings.groups_claim is None:
        return frozenset()
    found = _claim(claims, settings.groups_claim)
    if found is None:
        return None
    names = found if isinstance(found, list | dict) else [found]
    return frozenset(str(name).removeprefix("/") for name in names if isinstance(name, str | int))


def has_too_many_groups(claims: Claims, settings: SsoSettings) -> bool:
    """Past 200 groups, Entra sends a pointer to its own API in place of the list."""
    pointers = claims.get("_claim_names")
    if isinstance(pointers, dict) and settings.groups_claim in pointers:
        return True
    return settings.groups_claim == "groups" and bool(claims.get("hasgroups"))


def is_allowed(groups: frozenset[str], settings: SsoSettings) -> bool:
    allowed = settings.allowed_groups
    return allowed is None or ANYONE in allowed or not groups.isdisjoint([*allowed, *settings.roles])


def role_of(groups: frozenset[str], settings: SsoSettings) -> Role:
    return highest(["user", *(role for group, role in settings.roles.items() if group in groups)])


def own_groups(groups: frozenset[str], settings: SsoSettings) -> set[str]:
    """Under llmgw's names. A name that `groups` gives out is had only in that way."""
    given = {settings.groups[group] for group in groups if group in settings.groups}
    return given | (groups - settings.groups.keys() - set(settings.groups.values()))


def profile(claims: Claims) -> dict[str, str]:
    """The name and the email address, each if an account can hold it."""
    found = {}
    for field in ("name", "email"):
        with suppress(ValueError):
            if value := getattr(AccountChange.model_validate({field: claims.get(field)}), field):
                found[field] = value
    return found


def _stem(text: str) -> str:
    own_part = text.partition("@")[0].rpartition("\\")[2]
    plain = unicodedata.normalize("NFKD", own_part.casefold()).encode("ascii", "ignore").decode().lower()
    stem = re.sub(r"[^a-z0-9_.-]+", "-", plain).strip("_.-")
    if stem[:1].isdigit() or stem.startswith(("llmgw-", "systemd-")):
        stem = f"u{stem}"
    return stem[:_LONGEST_STEM]


def logins(claims: Claims) -> Iterator[str]:
    """Valid logins for this person, best first, without end."""
    stems = (_stem(claims[name]) for name in _LOGIN_CLAIMS if isinstance(claims.get(name), str))
    stem = next(filter(None, stems), "user")
    # `s1234` must not become `s12342`, which may be the next student's.
    joint = "-" if stem[-1].isdigit() else ""
    for login in itertools.chain([stem], (f"{stem}{joint}{number}" for number in itertools.count(2))):
        with suppress(ValueError):
            yield check_login(login)
