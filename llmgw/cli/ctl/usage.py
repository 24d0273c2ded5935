"""What each key has used."""

from typing import Annotated

import typer

from llmgw.cli.moments import moment
from llmgw.cli.output import show, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.control.usage.usage_csv import COLUMNS, as_csv
from llmgw.util.errors import BadInput


@command()
def usage(
    session: Session,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 7d, 2026-03-01 or 2026-03-01T14:00.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Up to, and without, this time. A date is its 00:00.")
    ] = None,
    account: Annotated[str | None, typer.Option(metavar="LOGIN", help="Only this account's keys.")] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV for a spreadsheet.")] = False,
) -> None:
    """Show requests and tokens by key and model."""
    if csv and session.as_json:
        raise BadInput("give --csv or --json, not both")
    query = {"since": moment("--since", since), "until": moment("--until", until), "account": account}
    found = session.client.get("/usage", **query)
    if session.as_json:
        show_json(found)
    elif csv:
        show(as_csv(found).removesuffix("\n"))
    else:
        show_table(
            [column.upper() for column in COLUMNS],
            ([row[column] for column in COLUMNS] for row in found),
            empty="No usage matches." if since or until or account else "No usage yet.",
        )
