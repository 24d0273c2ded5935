"""The people who use the cluster."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.config import expand_home, read_source
from llmgw.cli.ctl import limits
from llmgw.cli.ctl.declared import group_app
from llmgw.cli.output import one_line, show, show_json, show_table
from llmgw.cli.passwords import ask_secret
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput
from llmgw.util.readable import format_duration

app = group_app("accounts", help="Accounts, their passwords and ssh keys.")

LoginArgument = Annotated[str, typer.Argument(metavar="LOGIN", help="Also the name of the Linux user.")]
NameOption = Annotated[str | None, typer.Option("--name", help="The person's full name.")]
EmailOption = Annotated[str | None, typer.Option("--email", help="The person's email address.")]
RoleOption = Annotated[
    str | None, typer.Option("--role", help="admin, operator, viewer or user. A new account is a user.")
]
GroupsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--group",
        metavar="GROUP",
        help="May be repeated. Replaces the account's groups, and its API keys follow.",
    ),
]
KeysOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--ssh-key",
        metavar="FILE",
        help="A file of public keys, or - for standard input. May be repeated. Replaces the account's keys.",
    ),
]


def _read_keys(files: list[Path] | None) -> list[str] | None:
    """Parsed here as well as by the server, so that a private key given by mistake is never sent."""
    if not files:
        return None
    from llmgw.security import ssh_keys
    from llmgw.util.text import decode

    keys = []
    for path in files:
        # Enough to be over the limit in any encoding, so that no file is cut short in silence.
        content, name = read_source(expand_home(path), 4 * ssh_keys.MAX_BYTES + 8)
        keys += ssh_keys.parse(decode(content), name)
    return ssh_keys.distinct(keys)


@app.command()
@command(dry_run=True)
def add(
    session: Session,
    login: LoginArgument,
    name: NameOption = None,
    email: EmailOption = None,
    role: RoleOption = None,
    groups: GroupsOption = None,
    tokens: limits.TokensOption = None,
    ssh_key: KeysOption = None,
    same_person: Annotated[
        bool,
        typer.Option("--same-person", help="Give a removed login back to its holder, with files and usage."),
    ] = False,
    uid: Annotated[
        int | None,
        typer.Option("--uid", metavar="UID", help="Of the Linux user. Default: the next free one."),
    ] = None,
) -> None:
    """Add an account."""
    from llmgw.proto.actions.access import ADD_ACCOUNT

    profile = {"name": name, "email": email, "role": role, "uid": uid, "groups": groups or None}
    profile |= limits.changes(budget=tokens)
    session.run(ADD_ACCOUNT, login=login, ssh_keys=_read_keys(ssh_key), same_person=same_person, **profile)


@app.command("set")
@command(dry_run=True)
def change(
    session: Session,
    login: LoginArgument,
    name: NameOption = None,
    email: EmailOption = None,
    role: RoleOption = None,
    groups: GroupsOption = None,
    no_groups: Annotated[
        bool, typer.Option("--no-groups", help="Take it out of every group, which blocks its API keys.")
    ] = False,
    tokens: limits.TokensOption = None,
    ssh_key: KeysOption = None,
    no_ssh_keys: Annotated[bool, typer.Option("--no-ssh-keys", help="Take away every key.")] = False,
) -> None:
    """Change what is given, and keep the rest. Anyone may change their own ssh keys."""
    from llmgw.proto.actions.access import CHANGE_ACCOUNT, SET_OWN_SSH_KEYS

    if ssh_key and no_ssh_keys:
        raise BadInput("give either --ssh-key or --no-ssh-keys")
    if groups and no_groups:
        raise BadInput("give either --group or --no-groups")
    profile = {"name": name, "email": email, "role": role, "groups": [] if no_groups else groups or None}
    ssh_keys = [] if no_ssh_keys else _read_keys(ssh_key)
    only_keys = ssh_keys is not None and all(each is None for each in (tokens, *profile.values()))
    if only_keys and session.client.get("/me")["login"] == login:
        session.run(SET_OWN_SSH_KEYS, ssh_keys=ssh_keys)
    else:
        session.run(
            CHANGE_ACCOUNT, login=login, ssh_keys=ssh_keys, **profile, **limits.changes(budget=tokens)
        )


@app.command()
@command()
def password(
    session: Session,
    login: Annotated[str | None, typer.Argument(metavar="[LOGIN]", help="Default: your own account.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the password away.")] = False,
) -> None:
    """Set a password, and end the account's sessions. It is asked for, or read from standard input."""
    from llmgw.proto.actions.access import CHANGE_OWN_PASSWORD, REMOVE_PASSWORD, SET_PASSWORD

    me = session.client.get("/me")
    if login is None and me["account"] is None:
        raise BadInput(
            "the admin token has no password; name an account: `llmgw ctl accounts password LOGIN`"
        )
    login = login or me["login"]
    if remove:
        session.run(REMOVE_PASSWORD, login=login)
    elif me["account"] and login == me["login"]:
        current = ask_secret("Current password") if me["account"]["has_password"] else ""
        new = ask_secret("New password", twice=True)
        session.run(CHANGE_OWN_PASSWORD, current=current, password=new)
    else:
        new = ask_secret(f"New password for {one_line(login)}", twice=True)
        session.run(SET_PASSWORD, login=login, password=new)


@command()
def whoami(session: Session) -> None:
    """Show the name and role under which commands run."""
    me = session.client.get("/me")
    if session.as_json:
        show_json(me)
    else:
        show(f"{me['login']} (role {me['role']}{'' if me['account'] else ', by the admin token'})")


def _single_sign_on(identity: dict[str, Any] | None) -> str:
    if identity is None:
        return ""
    if identity["ends_at"] is None or identity["state"] == "suspended":
        return str(identity["state"])
    return f"{identity['state']}, {format_duration(max(0, identity['ends_at'] - time.time()))} left"


@app.command("list")
@command()
def list_accounts(session: Session) -> None:
    """List the accounts."""
    found = session.client.get("/accounts")
    if session.as_json:
        show_json(found)
        return
    sso = ["SSO"] if any(a.get("sso") for a in found) else []
    show_table(
        ["LOGIN", "UID", "ROLE", "GROUPS", "TOKENS", "PASSWORD", *sso, "KEYS", "EMAIL", "NAME"],
        (
            [
                a["login"],
                a["uid"],
                a["role"],
                ", ".join(a["groups"]),
                a["budget"],
                "yes" if a["has_password"] else "no",
                *([_single_sign_on(a["sso"])] if sso else []),
                len(a["ssh_keys"]),
                a["email"],
                a["name"],
            ]
            for a in found
        ),
        empty="No accounts; add one with `llmgw ctl accounts add LOGIN`.",
    )
