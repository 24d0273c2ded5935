"""Accounts, with their passwords, ssh keys and personal tokens."""

from typing import Any, get_args

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.forms import Dialog, Field, Form, Result, action
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.dashboard.wording import relative, url
from llmgw.api.roles import TheCaller, needs
from llmgw.control.access import accounts, passwords, personal_tokens, sign_in
from llmgw.proto.accounts import AccountChange, NewAccount, Role, TokenRequest
from llmgw.store import accounts as stored
from llmgw.util.errors import BadInput
from llmgw.util.readable import count

router = page_router()

_LOGIN = Field("login", kind="hidden")
_PROFILE = [
    Field("name", "Name", half=True),
    Field("email", "Email", half=True),
    Field(
        "role",
        "Role",
        "select",
        hint="A user has only their own keys and usage. A viewer also sees the fleet, an operator runs it, "
        "and an admin is root on every node.",
        options=get_args(Role)[::-1],
    ),
]
_NEW_PASSWORD = [
    Field("password", "New password", "password", required=True),
    Field("again", "The new password again", "password", required=True),
]


def _account(db: Connection, form: Form, *shown: str) -> list[object]:
    """A login that is removed and added again is another person's."""
    login = form.values.get("login") or form.values.get("account")
    account = accounts.existing(db, form.caller.acting_for(login or None))
    return [getattr(account, name) for name in ("created_at", *shown)]


def _token(db: Connection, form: Form) -> list[float]:
    theirs = personal_tokens.listing(db, form.caller, form.caller.acting_for(form["account"] or None))
    return [token.created_at for token in theirs if token.name == form["name"]]


@router.get("/accounts", dependencies=needs("admin"))
async def accounts_page(request: Request, cluster: TheCluster, q: str = "") -> Response:
    every = await cluster.store.read(stored.current)
    found = [
        each for each in every if q.lower() in f"{each.login} {each.name} {each.email} {each.role}".lower()
    ]
    return render(request, "accounts.html", accounts=found, q=q)


@router.get("/account", dependencies=needs("user"))
async def account_page(request: Request, cluster: TheCluster, caller: TheCaller, login: str = "") -> Response:
    whose = caller.acting_for(login or None)

    def read(db: Connection) -> dict[str, Any]:
        if whose == caller.login and not caller.has_account:
            return {"account": None}
        return {"account": accounts.existing(db, whose), "tokens": personal_tokens.listing(db, caller, whose)}

    return render(request, "account.html", **await cluster.store.read(read))


_ADD = Dialog(
    "Add an account",
    "Add",
    [
        Field("login", "Login", required=True),
        *_PROFILE,
        Field(
            "same_person", "This login was removed, and its holder gets their files and usage back", "check"
        ),
    ],
)


@action(router, "/add-account", "admin", _ADD)
async def add(form: Form) -> Result:
    request = form.body(NewAccount, "login", "name", "email", "role", "same_person")
    await form.write(accounts.add, form.caller.login, request)
    return Result(f"Added {request.login}.", goes_to=url("/account", login=request.login))


async def _as_it_is(form: Form) -> dict[str, str]:
    found = await form.cluster.store.read(accounts.existing, form.caller.acting_for(form["login"] or None))
    return {
        "name": found.name,
        "email": found.email,
        "role": found.role,
        "ssh_keys": "\n".join(found.ssh_keys),
    }


_EDIT = Dialog(
    "Edit {login}",
    "Save",
    [_LOGIN, *_PROFILE],
    subject=lambda db, form: _account(db, form, "name", "email", "role"),
)


@action(router, "/edit-account", "admin", _EDIT, _as_it_is)
async def edit(form: Form) -> Result:
    changed = {
        name: form[name] for name, was in (await _as_it_is(form)).items() if form.values.get(name, was) != was
    }
    if changed:
        request = form.body(AccountChange, **changed)
        await form.write(accounts.change, form.caller.login, form["login"], request)
    return Result(f"Saved {form['login']}." if changed else "Nothing was changed.")


_REMOVE = Dialog(
    "Remove {login}",
    "Remove",
    [_LOGIN],
    about="Their sessions, tokens, API keys and ssh keys stop working. Their files stay.",
    subject=_account,
    harmful=True,
)


@action(router, "/remove-account", "admin", _REMOVE)
async def remove(form: Form) -> Result:
    await form.write(accounts.remove, form.caller.login, form["login"])
    return Result(f"Removed {form['login']}.", goes_to=url("/accounts"))


_SSH = Dialog(
    "ssh keys of {login}",
    "Save",
    [
        _LOGIN,
        Field("ssh_keys", "Public keys", "area", hint="One a line.", example="ssh-ed25519 AAAA… laptop"),
    ],
    subject=lambda db, form: _account(db, form, "ssh_keys"),
)


@action(router, "/ssh-keys", "user", _SSH, _as_it_is)
async def set_ssh_keys(form: Form) -> Result:
    login = form.caller.acting_for(form["login"] or None)
    request = AccountChange(ssh_keys=[form["ssh_keys"]] if form["ssh_keys"] else [])
    saved = await form.write(accounts.change, form.caller.login, login, request)
    return Result(f"{login} has {count(len(saved.ssh_keys), 'ssh key')}.")


def _new_password(form: Form) -> str:
    if form.values["password"] != form.values["again"]:
        raise BadInput("the two new passwords differ; type them again")
    return form.values["password"]


_OWN_PASSWORD = Dialog(
    "Change your password",
    "Change",
    [Field("current", "Current password", "password", hint="Empty if you have none yet."), *_NEW_PASSWORD],
    about="Your other sessions end.",
)


@action(router, "/password", "user", _OWN_PASSWORD)
async def change_password(form: Form) -> Result:
    await passwords.change_own(form.cluster.store, form.caller, form.values["current"], _new_password(form))
    return Result("Changed your password.")


@action(
    router,
    "/set-password",
    "admin",
    Dialog(
        "Set the password of {login}",
        "Set",
        [_LOGIN, *_NEW_PASSWORD],
        about="Their sessions end.",
        subject=_account,
    ),
)
async def set_password(form: Form) -> Result:
    await passwords.set_for(
        form.cluster.store, form.caller.login, form["login"], _new_password(form), form.refuse_if_stale
    )
    return Result(f"Set the password of {form['login']}.")


@action(
    router,
    "/invite",
    "admin",
    Dialog(
        "A sign-in link for {login}",
        "Make the link",
        [_LOGIN],
        about="Whoever opens it is signed in as them.",
        subject=_account,
    ),
)
async def invite(form: Form) -> Result:
    link = await form.write(sign_in.new_link, form.caller, form["login"])
    # Behind a proxy, only the browser knows whether the address starts with https.
    origin = form.request.headers.get("origin") or str(form.request.base_url).rstrip("/")
    return Result(f"It works once, and expires {relative(link.expires_at + 1)}.", secret=origin + link.path)


@action(
    router,
    "/end-sessions",
    "admin",
    Dialog("Sign {login} out everywhere", "Sign out", [_LOGIN], harmful=True),
)
async def end_sessions(form: Form) -> Result:
    ended = await form.write(sign_in.end_all, form.caller.login, form["login"])
    return Result(f"Ended {count(ended.sessions, 'session')} of {ended.login}.")


_TOKEN = Dialog(
    "Create a personal token for {account}",
    "Create",
    [
        Field("account", kind="hidden"),
        Field("name", "Name", example="laptop", required=True, half=True),
        Field("expires", "Expires after", example="90d", half=True),
    ],
    about="With it, the CLI and the console act under this name and role.",
)


@action(router, "/create-token", "user", _TOKEN)
async def create_token(form: Form) -> Result:
    request = form.body(TokenRequest, "name", "expires", "account")
    made = await form.write(personal_tokens.create, form.caller, request)
    return Result(f"Created the token {made.name}.", secret=made.token)


@action(
    router,
    "/revoke-token",
    "user",
    Dialog(
        "Revoke the token {name}",
        "Revoke",
        [Field("name", kind="hidden"), Field("account", kind="hidden")],
        harmful=True,
        subject=_token,
    ),
)
async def revoke_token(form: Form) -> Result:
    await form.write(personal_tokens.revoke, form.caller, form["name"], form["account"] or None)
    return Result(f"Revoked the token {form['name']}.")
