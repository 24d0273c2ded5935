"""Personal tokens."""

import time
from typing import Annotated, Any

import typer

from llmgw.cli import revoking
from llmgw.cli.ctl.declared import group_app
from llmgw.cli.output import ago
from llmgw.cli.session import Session, command
from llmgw.util.readable import format_duration

app = group_app("tokens", help="Personal tokens, with which commands run under an account's name and role.")

AccountOption = Annotated[
    str | None, typer.Option("--account", metavar="LOGIN", help="Another account than yours, for admins.")
]


def _row(token: dict[str, Any]) -> list[object]:
    used = ago(token["used_at"]) if token["used_at"] else "never"
    left = round(token["expires_at"] - time.time())
    expires = f"in {format_duration(left)}" if left > 0 else "expired"
    return [token["login"], token["name"], f"{token['prefix']}…", token["created_by"], used, expires]


@app.command("list")
@command()
def list_tokens(
    session: Session,
    account: AccountOption = None,
) -> None:
    """List your tokens. An admin sees everyone's."""
    session.show_table(
        session.client.get("/tokens", account=account),
        ["ACCOUNT", "NAME", "TOKEN", "MADE BY", "USED", "EXPIRES"],
        _row,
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
