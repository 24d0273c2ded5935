"""What each key, account or group has used."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli import svg
from llmgw.cli.moments import moment
from llmgw.cli.output import say, show, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.control.usage.usage_csv import AMOUNTS, HOW_MEASURED, NAMES, TOKENS, as_csv, columns
from llmgw.util.errors import BadInput


class By(StrEnum):
    """What a report has a row for."""

    KEY = "key"
    ACCOUNT = "account"
    GROUP = "group"


def _show_rows(rows: Sequence[Mapping[str, Any]], by: str | None, empty: str) -> None:
    names = columns(by)
    if by and rows:
        sums = {name: sum(row[name] for row in rows) for name in (*TOKENS, *AMOUNTS)}
        rows = [*rows, {**dict.fromkeys(NAMES[by]), by: "(total)", **sums}]
    cells = ([f"{row[name]:.3f}" if name in AMOUNTS else row[name] for name in names] for row in rows)
    show_table([name.upper() for name in names], cells, empty=empty)
    if by and rows:
        say(HOW_MEASURED)


@command()
def usage(
    session: Session,
    by: Annotated[
        By | None, typer.Option(case_sensitive=False, help="Sum up by this, with GPU-hours and kWh.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 7d, 2026-03-01 or 2026-03-01T14:00.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Up to, and without, this time. A date is its 00:00.")
    ] = None,
    account: Annotated[str | None, typer.Option(metavar="LOGIN", help="Only this account's.")] = None,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only what this group was charged.")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV for a spreadsheet.")] = False,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Also draw the report. It needs --by.")
    ] = None,
) -> None:
    """Show requests and tokens by key and model, or with --by, what to charge each key, account or group."""
    if csv and session.as_json:
        raise BadInput("give --csv or --json, not both")
    if chart and not by:
        raise BadInput("--chart draws a report; add --by group, --by account or --by key")
    if chart:
        svg.check(chart)
    start, end = moment("--since", since), moment("--until", until)
    query = {"since": start, "until": end, "account": account, "group": group}
    found = (
        session.client.get("/usage/report", by=by.value, **query)
        if by
        else session.client.get("/usage", **query)
    )
    if chart and by:
        from llmgw.cli.usage_chart import draw

        svg.save(chart, draw(found, by, start, end))
    if session.as_json:
        show_json(found)
    elif csv:
        show(as_csv(found, by).removesuffix("\n"))
    else:
        _show_rows(found, by, "No usage matches." if since or until or account or group else "No usage yet.")
