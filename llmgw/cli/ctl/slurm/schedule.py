"""Weekly windows."""

from llmgw.cli.ctl.declared import group_app
from llmgw.cli.session import Session, command

app = group_app("slurm", "schedule", help="Lend nodes in a weekly window.")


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
