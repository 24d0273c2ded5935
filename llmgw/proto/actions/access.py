"""Accounts, passwords, personal tokens and sign-in links."""

from dataclasses import replace
from typing import get_args

from llmgw.proto.accounts import (
    Account,
    AccountChange,
    LinkRequest,
    NewAccount,
    NewPassword,
    NewToken,
    OwnSshKeys,
    PasswordChange,
    Role,
    SignedOut,
    TokenRequest,
    TokenView,
    UidRange,
)
from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.proto.keys import RevokeRequest
from llmgw.proto.names import Name
from llmgw.proto.views import Body, SignInLink

LOGIN = Input("login", hint="Also the name of the Linux user.", fixed=True, argument=True, metavar="LOGIN")
BUDGET = Input(
    "budget", "Token budget", "Such as 5M/month or 200k/day.", "none", half=True, option="--tokens"
)
_PROFILE = [
    Input("name", "Name", half=True),
    Input("email", "Email", half=True),
    Input(
        "role",
        "Role",
        "A user has only their own keys and usage. A viewer also sees the fleet, an operator runs it, "
        "and an admin is root on every node.",
        options=get_args(Role)[::-1],
    ),
    Input(
        "groups",
        "Groups",
        "One a line. The account's API keys follow.",
        kind="lines",
        half=True,
        option="--group",
    ),
    BUDGET,
]
_ACCOUNT = Input("account", hint="Another account than yours, for admins.", fixed=True, metavar="LOGIN")
BY_NAME = [Input("name", fixed=True), _ACCOUNT]


class OneAccount(Body):
    """A request that only names an account."""

    login: str


class ChangeAccount(AccountChange, OneAccount):
    """An account, and what changes about it."""


class SetPassword(NewPassword, OneAccount):
    """An account, and its new password."""


class Owner(Body):
    """Whose key or token is meant, where that is not the caller."""

    account: Name | None = None


class RevokeByName(Owner):
    """The key or the token to revoke."""

    name: str


ADD_ACCOUNT = Action(
    "add_account",
    "POST /accounts",
    "admin",
    NewAccount,
    Account,
    "Add an account.",
    inputs=[
        replace(LOGIN, label="Login", fixed=False),
        *_PROFILE,
        Input("uid", "Uid", "Of the Linux user. It cannot be changed later.", "the next free one", half=True),
        Input("same_person", "This login was removed, and its holder gets their files and usage back"),
    ],
    dialog=Dialog("/add-account", "Add an account", "Add"),
)
SET_UID_RANGE = Action(
    "set_uid_range",
    "POST /uid-range",
    "admin",
    UidRange,
    UidRange,
    "Choose the uids that new accounts get.",
    about="Present accounts keep theirs. The default is 70000 to 99999.",
    inputs=[Input("first", argument=True, metavar="FIRST"), Input("last", argument=True, metavar="LAST")],
    command="accounts uids",
)
CHANGE_ACCOUNT = Action(
    "change_account",
    "POST /accounts/{login:path}",
    "admin",
    ChangeAccount,
    Account,
    "Change an account.",
    about="A new role ends its sessions.",
    inputs=[LOGIN, *_PROFILE],
    body=AccountChange,
    dialog=Dialog("/edit-account", "Edit {login}", "Save"),
)
SET_OWN_SSH_KEYS = Action(
    "set_own_ssh_keys", "POST /me/ssh-keys", "user", OwnSshKeys, Account, "Replace the caller's ssh keys."
)
REMOVE_ACCOUNT = Action(
    "remove_account",
    "DELETE /accounts/{login:path}",
    "admin",
    OneAccount,
    Account,
    "Remove an account.",
    about="Its sessions, tokens, API keys and ssh keys stop working, and its Linux user is locked. Its files stay.",
    inputs=[LOGIN],
    command="accounts remove",
    dialog=Dialog("/remove-account", "Remove {login}", "Remove", harmful=True),
)
SET_PASSWORD = Action(
    "set_password",
    "POST /passwords/{login:path}",
    "admin",
    SetPassword,
    Account,
    "Set an account's password, and end its sessions.",
    body=NewPassword,
    has_dry_run=False,
    dialog=Dialog("/set-password", "Set the password of {login}", "Set"),
)
REMOVE_PASSWORD = Action(
    "remove_password",
    "DELETE /passwords/{login:path}",
    "admin",
    OneAccount,
    Account,
    "Take an account's password away, and end its sessions.",
    has_dry_run=False,
)
CHANGE_OWN_PASSWORD = Action(
    "change_own_password",
    "POST /me/password",
    "user",
    PasswordChange,
    Account,
    "Change your own password, and end your other sessions.",
    has_dry_run=False,
    dialog=Dialog("/password", "Change your password", "Change"),
    errors={429: "Too many wrong passwords. `Retry-After` says for how many seconds."},
)
END_SESSIONS = Action(
    "end_sessions",
    "DELETE /sessions/{login:path}",
    "admin",
    OneAccount,
    SignedOut,
    "End an account's browser sessions and unused links.",
    inputs=[replace(LOGIN, hint="An account, or admin for the admin token.")],
    command="accounts sign-out",
    dialog=Dialog("/end-sessions", "Sign {login} out everywhere", "Sign out", harmful=True),
)
CREATE_TOKEN = Action(
    "create_token",
    "POST /tokens",
    "user",
    TokenRequest,
    NewToken,
    "Make a personal token, with which the CLI and the console act under an account's name and role.",
    about="A personal token cannot make one for its own account.",
    inputs=[
        Input("name", "Name", "What the token is for.", "laptop", half=True, argument=True, metavar="NAME"),
        Input("expires", "Expires after", "Up to 3650d. Default: 90d.", half=True, metavar="DURATION"),
        _ACCOUNT,
    ],
    has_dry_run=False,
    command="tokens create",
    dialog=Dialog("/create-token", "Create a personal token for {account}", "Create"),
)
REVOKE_ANY_TOKEN = Action(
    "revoke_any_token",
    "POST /tokens/revoke",
    "user",
    RevokeRequest,
    TokenView,
    "Revoke a personal token by its name, prefix or value, and end the sessions that its links opened.",
)
REVOKE_TOKEN = Action(
    "revoke_token",
    "DELETE /tokens/{name:path}",
    "user",
    RevokeByName,
    TokenView,
    "Revoke a personal token, and end the sessions that its links opened.",
    inputs=BY_NAME,
    body=Owner,
    dialog=Dialog("/revoke-token", "Revoke the token {name}", "Revoke", harmful=True),
)
CREATE_SIGN_IN_LINK = Action(
    "create_sign_in_link",
    "POST /sign-in-links",
    "user",
    LinkRequest,
    SignInLink,
    "Make a link that signs a browser in once.",
    about="Whoever opens it acts under that account's name and role.",
    has_dry_run=False,
)
