"""What is left of each token budget."""

from typing import Annotated, Any

import typer

from llmgw.cli.output import show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.readable import format_moment

SPENDING = ["SPENT", "LEFT", "RENEWS"]


def spending_cells(status: dict[str, Any] | None) -> list[str | None]:
    if status is None:
        return [None] * len(SPENDING)
    return [f"{status['spent']:,}", f"{status['left']:,}", format_moment(status["renews_at"])]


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
    rows = (
        [b["kind"], b["name"], b["account"], b["state"], f"{b['tokens']:,}/{b['period']}", *spending_cells(b)]
        for b in found
    )
    show_table(["KIND", "NAME", "ACCOUNT", "STATE", "TOKENS", *SPENDING], rows, empty="No budget applies.")
