"""Accounts that sign in through an OpenID Connect issuer."""

from dataclasses import dataclass
from typing import Literal

from llmgw.proto.base import Message

IdentityState = Literal["vouched", "ending", "refused", "suspended"]
"""- `vouched`: all works.
- `ending`: all works, but the issuer last vouched so long ago that the person should sign in again.
- `refused`: the issuer has refused a check. Sessions and personal tokens have stopped, and the rest lasts a while.
- `suspended`: API keys and the Linux user have stopped too.

A sign-in leads back to `vouched` from each of them.
"""


class Identity(Message):
    """Ties an account to a subject of an issuer, and says whether that issuer still vouches for it."""

    login: str
    issuer: str
    subject: str
    state: IdentityState = "vouched"
    why: str = ""
    """For any state but `vouched`."""
    vouched_at: float
    """The last sign-in, or the last check that the issuer passed."""
    refused_at: float | None = None
    ends_at: float | None = None
    """When the account is suspended unless its holder signs in, or when it was. None while checks renew it."""
    linked: bool = False
    """Whether an admin has tied the account to the subject, and not a first sign-in."""
    linux_user: bool = False
    """Whether it has one on Slurm's machines. It does if it is linked, or while it is in a group that llmgw knows."""

    @property
    def may_act(self) -> bool:
        """Whether the dashboard and the admin API are open to it."""
        return self.state in ("vouched", "ending")


@dataclass(frozen=True, repr=False)
class Attempt:
    """What ties the issuer's answer to one browser's one try at signing in."""

    redirect_uri: str
    state: str
    nonce: str
    verifier: str


def described(error: object, description: object = None) -> str:
    """An error of the issuer's, fit for one line of a page or the audit log."""
    text = f"{error}: {description}" if description else str(error)
    return "".join(each if each.isprintable() else " " for each in text[:300]).rstrip(".: ")
