"""The people who use the cluster."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.client import connect, segment
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption, pass_down
from llmgw.cli.output import one_line, show, show_json, show_table
from llmgw.cli.passwords import ask_secret
from llmgw.util.errors import BadInput

app = typer.Typer(help="Accounts, their passwords and ssh keys.", no_args_is_help=True, callback=pass_down)

LoginArgument = Annotated[str, typer.Argument(metavar="LOGIN", help="Also the name of the Linux user.")]
NameOption = Annotated[str | None, typer.Option("--name", help="The person's full name.")]
EmailOption = Annotated[str | None, typer.Option("--email", help="The person's email address.")]
RoleOption = Annotated[
    str | None, typer.Option("--role", help="admin, operator, viewer or user. A new account is a user.")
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
        name = "standard input" if str(path) == "-" else str(path)
        try:
            with sys.stdin.buffer if str(path) == "-" else path.expanduser().open("rb") as file:
                # Enough to be over the limit in any encoding, so that no file is cut short in silence.
                content = file.read(4 * ssh_keys.MAX_BYTES + 8)
        except (OSError, RuntimeError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise BadInput(
                f"cannot read {name[:200]}: {cause}; --ssh-key takes a file, such as ~/.ssh/id_ed25519.pub"
            ) from None
        keys += ssh_keys.parse(decode(content), name)
    return ssh_keys.distinct(keys)


def _show(account: dict[str, Any], what: str, as_json: bool) -> None:
    if as_json:
        show_json(account)
        return
    count = len(account["ssh_keys"])
    keys = f"{count or 'no'} ssh key{'' if count == 1 else 's'}"
    show(f"{account['login']}: {what} (role {account['role']}, uid {account['uid']}, {keys})")


@app.command()
def add(
    login: LoginArgument,
    name: NameOption = None,
    email: EmailOption = None,
    role: RoleOption = None,
    ssh_key: KeysOption = None,
    same_person: Annotated[
        bool,
        typer.Option("--same-person", help="Give a removed login back to its holder, with files and usage."),
    ] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Add an account."""
    body: dict[str, object] = {"login": login, "name": name, "email": email, "role": role}
    body |= {"ssh_keys": _read_keys(ssh_key), "same_person": same_person}
    _show(connect(config, admin, token_file).post("/accounts", body), "added", as_json)


@app.command("set")
def change(
    login: LoginArgument,
    name: NameOption = None,
    email: EmailOption = None,
    role: RoleOption = None,
    ssh_key: KeysOption = None,
    no_ssh_keys: Annotated[bool, typer.Option("--no-ssh-keys", help="Take away every key.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Change what is given, and keep the rest. Anyone may change their own ssh keys."""
    if ssh_key and no_ssh_keys:
        raise BadInput("give either --ssh-key or --no-ssh-keys")
    body = {
        "name": name,
        "email": email,
        "role": role,
        "ssh_keys": [] if no_ssh_keys else _read_keys(ssh_key),
    }
    client = connect(config, admin, token_file)
    only_keys = body["ssh_keys"] is not None and (name, email, role) == (None, None, None)
    if only_keys and client.get("/me")["login"] == login:
        account = client.post("/me/ssh-keys", {"ssh_keys": body["ssh_keys"]})
    else:
        account = client.post(f"/accounts/{segment(login)}", body)
    _show(account, "changed", as_json)


@app.command()
def password(
    login: Annotated[str | None, typer.Argument(metavar="[LOGIN]", help="Default: your own account.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the password away.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Set a password, and end the account's sessions. It is asked for, or read from standard input."""
    client = connect(config, admin, token_file)
    me = client.get("/me")
    if login is None and me["account"] is None:
        raise BadInput(
            "the admin token has no password; name an account: `llmgw ctl accounts password LOGIN`"
        )
    login = login or me["login"]
    if remove:
        account = client.delete(f"/passwords/{segment(login)}")
    elif me["account"] and login == me["login"]:
        current = ask_secret("Current password") if me["account"]["has_password"] else ""
        new = ask_secret("New password", twice=True)
        account = client.post("/me/password", {"current": current, "password": new})
    else:
        new = ask_secret(f"New password for {one_line(login)}", twice=True)
        account = client.post(f"/passwords/{segment(login)}", {"password": new})
    _show(account, "password removed" if remove else "password set", as_json)


@app.command("sign-out")
def sign_out(
    login: Annotated[str, typer.Argument(metavar="LOGIN", help="An account, or admin for the admin token.")],
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """End an account's browser sessions and unused links."""
    ended = connect(config, admin, token_file).delete(f"/sessions/{segment(login)}")
    if as_json:
        show_json(ended)
    else:
        show(f"{ended['login']}: ended {ended['sessions']} session{'' if ended['sessions'] == 1 else 's'}")


def whoami(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Show the name and role under which commands run."""
    me = connect(config, admin, token_file).get("/me")
    if as_json:
        show_json(me)
    else:
        show(f"{me['login']} (role {me['role']}{'' if me['account'] else ', by the admin token'})")


@app.command("list")
def list_accounts(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List the accounts."""
    found = connect(config, admin, token_file).get("/accounts")
    if as_json:
        show_json(found)
        return
    show_table(
        ["LOGIN", "UID", "ROLE", "PASSWORD", "KEYS", "EMAIL", "NAME"],
        (
            [
                a["login"],
                a["uid"],
                a["role"],
                "yes" if a["has_password"] else "no",
                len(a["ssh_keys"]),
                a["email"],
                a["name"],
            ]
            for a in found
        ),
        empty="No accounts; add one with `llmgw ctl accounts add LOGIN`.",
    )


@app.command()
def remove(
    login: LoginArgument,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Remove an account. Its tokens and keys are revoked, its Linux user is locked, and its files stay."""
    account = connect(config, admin, token_file).delete(f"/accounts/{segment(login)}")
    if as_json:
        show_json(account)
    else:
        show(one_line(f"{account['login']}: removed; its files stay"))
