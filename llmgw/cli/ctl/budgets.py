"""What is left of each token budget."""

from typing import Annotated

import typer

from llmgw.cli.output import show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.readable import format_moment


@command()
def budgets(
    session: Session,
    account: Annotated[
        str | None, typer.Option(metavar="LOGIN", help="Only this account's, its keys' and its groups'.")
    ] = None,
) -> None:
    """Show each token budget, what is spent of it, and when it renews."""
    found = session.client.get("/budgets", account=account)
    if session.as_json:
        show_json(found)
        return
    show_table(
        ["KIND", "NAME", "ACCOUNT", "STATE", "BUDGET", "SPENT", "LEFT", "RENEWS"],
        (
            [
                *(each[column] for column in ("kind", "name", "account", "state")),
                f"{each['tokens']:,}/{each['period']}",
                f"{each['spent']:,}",
                f"{each['left']:,}",
                format_moment(each["renews_at"]),
            ]
            for each in found
        ),
        empty="No budget applies.",
    )
