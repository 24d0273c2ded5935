"""Personal tokens."""

import time
from typing import Annotated

import typer

from llmgw.cli import revoking
from llmgw.cli.config import pass_down
from llmgw.cli.ctl.declared import group
from llmgw.cli.output import ago, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.readable import format_duration

app = typer.Typer(
    cls=group("tokens"),
    help="Personal tokens, with which commands run under an account's name and role.",
    no_args_is_help=True,
    callback=pass_down,
)

AccountOption = Annotated[
    str | None, typer.Option("--account", metavar="LOGIN", help="Another account than yours, for admins.")
]


def _expiry(moment: float) -> str:
    left = round(moment - time.time())
    return f"in {format_duration(left)}" if left > 0 else "expired"


@app.command("list")
@command()
def list_tokens(
    session: Session,
    account: AccountOption = None,
) -> None:
    """List your tokens. An admin sees everyone's."""
    found = session.client.get("/tokens", account=account)
    if session.as_json:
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
@command(dry_run=True)
def revoke(
    session: Session,
    which: Annotated[
        list[str],
        typer.Argument(metavar="NAME|PREFIX|TOKEN", help="One token. `-` reads it from standard input."),
    ],
    account: AccountOption = None,
) -> None:
    """Revoke a token, at once."""
    from llmgw.proto.actions.access import REVOKE_ANY_TOKEN

    session.run(REVOKE_ANY_TOKEN, which=revoking.one_of(which), account=account)
