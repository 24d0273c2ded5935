"""People who use the cluster. A login is also a Linux user's name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from llmgw.proto.base import Message
from llmgw.proto.groups import Budget, GroupName, LimitChange
from llmgw.proto.names import Name, is_one_line
from llmgw.proto.sso import Identity
from llmgw.proto.units import Duration
from llmgw.proto.views import Body
from llmgw.util.errors import Forbidden

UIDS = range(70_000, 100_000)
"""The default: above `useradd`'s and systemd's users, and below subordinate ids and those of directories."""
_LOWEST_UID, _HIGHEST_UID = 1000, 2**31 - 2
_RESERVED_UIDS = range(60_000, UIDS.start)


def why_unsafe(first: int, last: int) -> str | None:
    """Why no account may have one of the uids from `first` to `last`."""
    if first < _LOWEST_UID:
        return f"uids below {_LOWEST_UID} belong to root and the system's own users"
    if last > _HIGHEST_UID:
        return f"uids above {_HIGHEST_UID} are taken for negative numbers by some programs and file systems"
    if first < _RESERVED_UIDS.stop and last >= _RESERVED_UIDS.start:
        reserved = f"{_RESERVED_UIDS[0]} to {_RESERVED_UIDS[-1]}"
        return f"uids from {reserved} are kept for systemd, Slurm, `nobody` and llmgw's group"
    return None


def _check_uid(uid: int) -> int:
    if why := why_unsafe(uid, uid):
        raise ValueError(f"{why}; choose another")
    return uid


_SYSTEM_NAMES = """
    abrt adm admin apache at audio avahi backup bin cdrom centos chrony cloud-user crontab daemon dbus debian
    dialout dip disk dnsmasq docker ec2-user enroot fax floppy ftp games gnats halt input irc kmem kvm list
    lock lp lxd mail man mem messagebus munge mysql netdev news nfsnobody nginx nobody nogroup ntp
    nvidia-persistenced operator plugdev polkitd postfix postgres prometheus proxy render rocky root rpc
    rpcuser sasl sgx shadow shutdown slurm slurmrestd src ssh sshd sssd staff statd sudo sync sys syslog tape
    tcpdump tss tty ubuntu users utmp uucp uuidd video voice wheel www-data
"""


def check_login(value: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_.-]{0,31}", value):
        raise ValueError(
            f"{value[:80]!r} is not a login: use up to 32 lower-case letters, digits, dots, dashes and "
            "underscores, starting with a letter"
        )
    if value in _SYSTEM_NAMES.split() or value == "llmgw" or value.startswith(("llmgw-", "systemd-")):
        raise ValueError(f"{value!r} is the name of a system user or group; choose another login")
    if value == "temporal":
        raise ValueError("'temporal' is the author of signals in the audit log; choose another login")
    return value


def _check_full_name(value: str) -> str:
    if len(value) > 200 or not is_one_line(value):
        raise ValueError(f"{value[:80]!r} is not a name: use up to 200 printable characters on one line")
    return value.strip()


def _check_email(value: str) -> str:
    value = value.strip()
    if value and not (
        len(value) <= 254 and value.isprintable() and re.fullmatch(r"[^\s@<>,;]+@[^\s@<>,;]+", value)
    ):
        raise ValueError(f"{value[:80]!r} is not an email address; write one such as name@example.org")
    return value


FullName = Annotated[str, AfterValidator(_check_full_name)]
Email = Annotated[str, AfterValidator(_check_email)]
Uid = Annotated[int, AfterValidator(_check_uid)]
Role = Literal["admin", "operator", "viewer", "user"]
_RANK: dict[Role, int] = {"user": 0, "viewer": 1, "operator": 2, "admin": 3}

TOKEN_HOLDER = "admin"
"""The name under which the admin token acts. No account can have it."""


def highest(roles: list[Role]) -> Role:
    return max(roles, key=_RANK.__getitem__)


@dataclass(frozen=True)
class Caller:
    """Who has made a request to the admin API, and with which role."""

    login: str
    role: Role
    session: str | None = None
    """The digest of the browser session that the call came in."""
    token: str | None = None
    """The digest of the personal token that made the call, or the link that opened its session."""
    sign_in_by: float | None = None
    """For a session: when its account is suspended, unless its holder signs in through the issuer again."""

    @property
    def has_account(self) -> bool:
        return self.login != TOKEN_HOLDER

    def may(self, role: Role) -> bool:
        return _RANK[self.role] >= _RANK[role]

    def require(self, role: Role, what: str = "this") -> None:
        if not self.may(role):
            raise Forbidden(
                f"{what} needs the role {role}, and {self.login} has {self.role}; an admin can change "
                f"that with `llmgw ctl accounts set {self.login} --role {role}`"
            )

    def acting_for(self, account: str | None) -> str:
        """The login that a request is about: the caller's own, unless an admin names another."""
        if account not in (None, self.login):
            self.require("admin", "acting for another account")
        return self.login if account is None else account


class AccountChange(LimitChange):
    """None leaves a field as it is."""

    name: FullName | None = None
    email: Email | None = None
    role: Role | None = None
    ssh_keys: list[str] | None = Field(None, max_length=100)
    """Each is a public key or the text of a file of them. They replace the account's keys."""
    groups: list[GroupName] | None = Field(None, max_length=200)
    """They replace the account's groups, and its API keys follow."""
    budget: Budget | None = None
    """For all of its API keys together."""
    clear: Sequence[Literal["budget"]] = ()


class NewAccount(AccountChange):
    """An account to add."""

    login: Annotated[str, AfterValidator(check_login)]
    same_person: bool = False
    """The login was removed, and its holder is back. They get their files and their past usage."""
    uid: Uid | None = None
    """Also the gid of its own group. None takes the next of the range."""


class UidRange(Body):
    """The uids that new accounts get, with both ends."""

    first: int
    last: int

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.first > self.last:
            raise ValueError(f"{self.first} is above {self.last}; give the lower uid first")
        if why := why_unsafe(self.first, self.last):
            raise ValueError(f"{why}; choose a range without them")
        return self


class Account(Message):
    """A person who may sign in, and who may have a Linux user on Slurm's machines."""

    login: str
    uid: int
    name: str = ""
    email: str = ""
    role: Role = "user"
    ssh_keys: list[str] = Field(default_factory=list)
    groups: list[str] = Field(default_factory=list)
    budget: Budget | None = None
    """For all of its keys together."""
    has_password: bool = False
    sso: Identity | None = None
    """None for a local account. Otherwise the issuer owns `name`, `email`, `role` and `groups`, and sets them at
    each sign-in and check, so no file should hold them. Admins still own `uid`, `ssh_keys` and `budget`."""
    created_at: float
    removed_at: float | None = None


class Me(Message):
    """The caller's name, role and account."""

    login: str
    role: Role
    account: Account | None
    """None for the admin token."""


class OwnSshKeys(Body):
    """The ssh keys that the caller sets for their own account."""

    ssh_keys: list[str] = Field(max_length=100)
    """Each is a public key or the text of a file of them. They replace the account's keys."""


class NewPassword(Body):
    """A password that an admin sets for an account."""

    password: str = Field(repr=False)


class PasswordChange(NewPassword):
    """The caller's new password, with the present one as proof."""

    current: str = Field("", repr=False)
    """Left out where the account has no password yet."""


class LinkRequest(Body):
    """Asks for a sign-in link."""

    account: str | None = Field(None, max_length=32)
    """Whom the link signs in. Only an admin may name another."""


class SignedOut(Message):
    """How many of an account's sessions were ended."""

    login: str
    sessions: int


def _check_life(seconds: float) -> float:
    if not 0 < seconds <= 3650 * 86400:
        raise ValueError("a token lasts for more than 0s and at most 3650d; give a time such as 90d")
    return seconds


class TokenRequest(Body):
    """A personal token to make."""

    name: Name
    expires: Annotated[Duration, AfterValidator(_check_life)] = 90 * 86400.0
    """From now, with a unit: `12h`, `90d`. At most `3650d`."""
    account: str | None = Field(None, max_length=32)
    """Whom the token acts as. Only an admin may name another."""


class TokenView(Message):
    """A personal token, without its secret."""

    login: str
    name: str
    prefix: str
    created_by: str
    created_at: float
    expires_at: float
    used_at: float | None = None
    """To the minute."""


class NewToken(TokenView):
    """A personal token that has just been made, with its secret."""

    token: str = Field(repr=False)
    """Shown this once."""
