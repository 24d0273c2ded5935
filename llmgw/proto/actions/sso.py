"""Tying an account to the issuer, and setting it free."""

from typing import Annotated

from pydantic import StringConstraints

from llmgw.proto.accounts import Account
from llmgw.proto.actions.access import LOGIN, OneAccount
from llmgw.proto.actions.action import Action
from llmgw.proto.actions.inputs import Input
from llmgw.proto.views import Body


class Subject(Body):
    """A person at the issuer."""

    subject: Annotated[str, StringConstraints(strip_whitespace=True, max_length=255, pattern=r"^[ -~]+$")]
    """The `sub` of their ID tokens."""


class LinkAccount(Subject, OneAccount):
    """An account, and who at the issuer holds it."""


LINK_ACCOUNT = Action(
    "link_account",
    "POST /identities/{login:path}",
    "admin",
    LinkAccount,
    Account,
    "Let a subject of the issuer sign in to an existing account.",
    about="Its password is removed, and from then on its role and groups follow the issuer.",
    inputs=[
        LOGIN,
        Input("subject", hint="The person's `sub` at the issuer.", argument=True, metavar="SUBJECT"),
    ],
    body=Subject,
    command="accounts link",
)
UNLINK_ACCOUNT = Action(
    "unlink_account",
    "DELETE /identities/{login:path}",
    "admin",
    OneAccount,
    Account,
    "Make an account of the issuer a local one.",
    about="It keeps its role, groups and keys, which work again if it was suspended. The issuer is no longer asked.",
    inputs=[LOGIN],
    command="accounts unlink",
)
