"""Personal tokens."""

import time
from typing import Annotated

import typer

from llmgw.cli import revoking
from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption, pass_down
from llmgw.cli.output import ago, say, show, show_json, show_table
from llmgw.util.readable import format_duration

app = typer.Typer(
    help="Personal tokens, with which commands run under an account's name and role.",
    no_args_is_help=True,
    callback=pass_down,
)

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="What the token is for, such as laptop.")]
AccountOption = Annotated[
    str | None, typer.Option("--account", metavar="LOGIN", help="Another account than yours, for admins.")
]


def _expiry(moment: float) -> str:
    left = round(moment - time.time())
    return f"in {format_duration(left)}" if left > 0 else "expired"


@app.command()
def create(
    name: NameArgument,
    account: AccountOption = None,
    expires: Annotated[str, typer.Option("--expires", help="How long it lasts, up to 3650d.")] = "90d",
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Make a token. It is shown this once."""
    body = {"name": name, "account": account, "expires": expires}
    made = connect(config, admin, token_file).post("/tokens", body)
    if as_json:
        show_json(made)
        return
    show(made["token"])
    say(
        f"It acts as {made['login']}, expires {_expiry(made['expires_at'])}, and is not shown again. "
        "Give it with --token-file FILE or LLMGW_ADMIN_TOKEN."
    )


@app.command("list")
def list_tokens(
    account: AccountOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List your tokens. An admin sees everyone's."""
    found = connect(config, admin, token_file).get("/tokens", account=account)
    if as_json:
        show_json(found)
        return
    show_table(
        ["ACCOUNT", "NAME", "TOKEN", "MADE BY", "USED", "EXPIRES"],
        (
            [
                t["login"],
                t["name"],
                f"{t['prefix']}…",
                t["created_by"],
                ago(t["used_at"]) if t["used_at"] else "never",
                _expiry(t["expires_at"]),
            ]
            for t in found
        ),
        empty="No tokens; make one with `llmgw ctl tokens create NAME --account LOGIN`.",
    )


@app.command(context_settings=revoking.SETTINGS)
def revoke(
    which: Annotated[
        list[str],
        typer.Argument(metavar="NAME|PREFIX|TOKEN", help="One token. `-` reads it from standard input."),
    ],
    account: AccountOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Revoke a token, at once."""
    request = {"which": revoking.one_of(which), "account": account}
    token = connect(config, admin, token_file).post("/tokens/revoke", request)
    if as_json:
        show_json(token)
    else:
        show(f"{token['login']}: token {token['name']} revoked")
