"""What is left of each token budget."""

from typing import Annotated, Any

import typer

from llmgw.cli.session import Session, command
from llmgw.util.readable import format_moment

SPENDING = ["SPENT", "LEFT", "RENEWS"]


def spending_cells(status: dict[str, Any] | None) -> list[str | None]:
    if status is None:
        return [None] * len(SPENDING)
    return [f"{status['spent']:,}", f"{status['left']:,}", format_moment(status["renews_at"])]


def _row(budget: dict[str, Any]) -> list[object]:
    tokens = f"{budget['tokens']:,}/{budget['period']}"
    return [
        budget["kind"],
        budget["name"],
        budget["account"],
        budget["state"],
        tokens,
        *spending_cells(budget),
    ]


@command()
def budgets(
    session: Session,
    account: Annotated[
        str | None, typer.Option(metavar="LOGIN", help="Only this account's, its keys' and its groups'.")
    ] = None,
) -> None:
    """Show each token budget, what is spent of it, and when it renews."""
    found = session.client.get("/budgets", account=account)
    headers = ["KIND", "NAME", "ACCOUNT", "STATE", "TOKENS", *SPENDING]
    session.show_table(found, headers, _row, empty="No budget applies.")
