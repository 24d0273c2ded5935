"""What needs attention."""

import typer

from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption
from llmgw.cli.output import one_line, show, show_json


def status(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Show what needs attention, worst first. Exits with 1 if anything does."""
    problems = connect(config, admin, token_file).get("/status")
    if as_json:
        show_json([{key: each[key] for key in ("severity", "subject", "what", "fix")} for each in problems])
    elif not problems:
        show("Nothing needs attention.")
    else:
        for each in problems:
            show(one_line(f"{each['severity']}: {each['subject']}: {each['what']}"))
            show(f"  fix: {one_line(each['fix'])}")
    if problems:
        raise typer.Exit(1)
