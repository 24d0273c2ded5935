"""Weekly windows."""

import typer

from llmgw.cli.config import pass_down
from llmgw.cli.ctl.declared import group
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
    session.show_table(
        session.client.get("/slurm/schedules"),
        ["SCHEDULE", "NODES", "DAYS", "FROM", "TO", "ZONE", "DETAIL"],
        lambda s: [
            s["name"],
            ",".join(s["nodes"]),
            s["days"],
            s["opens"],
            s["closes"],
            s["zone"],
            s["detail"],
        ],
        empty="No schedules.",
    )
