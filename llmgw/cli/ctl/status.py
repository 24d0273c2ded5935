"""What needs attention."""

import typer

from llmgw.cli.output import one_line, show, show_json
from llmgw.cli.session import Session, command


@command()
def status(session: Session) -> None:
    """Show what needs attention, worst first. Exits with 1 if anything does."""
    problems = session.client.get("/status")
    if session.as_json:
        show_json([{key: each[key] for key in ("severity", "subject", "what", "fix")} for each in problems])
    elif not problems:
        show("Nothing needs attention.")
    else:
        for each in problems:
            show(one_line(f"{each['severity']}: {each['subject']}: {each['what']}"))
            show(f"  fix: {one_line(each['fix'])}")
    if problems:
        raise typer.Exit(1)
