"""Weekly windows."""

import typer

from llmgw.cli.config import pass_down
from llmgw.cli.ctl.declared import group
from llmgw.cli.output import show_json, show_table
from llmgw.cli.session import Session, command

app = typer.Typer(
    cls=group("slurm", "schedule"),
    help="Lend nodes in a weekly window.",
    no_args_is_help=True,
    callback=pass_down,
)


@app.command("list")
@command()
def list_schedules(session: Session) -> None:
    """List the schedules."""
    found = session.client.get("/slurm/schedules")
    if session.as_json:
        show_json(found)
        return
    rows = (
        [s["name"], ",".join(s["nodes"]), s["days"], s["opens"], s["closes"], s["zone"], s["detail"]]
        for s in found
    )
    show_table(["SCHEDULE", "NODES", "DAYS", "FROM", "TO", "ZONE", "DETAIL"], rows, empty="No schedules.")
