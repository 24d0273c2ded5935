"""Weekly windows."""

from typing import Annotated

import typer

from llmgw.cli.client import connect, segment
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption, pass_down
from llmgw.cli.ctl.moves import GraceOption
from llmgw.cli.ctl.slurm.handover import ForceOption
from llmgw.cli.node_add import split_commas
from llmgw.cli.output import one_line, show, show_json, show_table

app = typer.Typer(help="Lend nodes in a weekly window.", no_args_is_help=True, callback=pass_down)
NameArgument = Annotated[str, typer.Argument(metavar="NAME")]


@app.command("set")
def set_schedule(
    name: NameArgument,
    nodes: Annotated[list[str], typer.Option(metavar="A,B")],
    days: Annotated[
        str, typer.Option("--days", metavar="DAYS", help="On which the window opens, such as mon-fri.")
    ],
    opens: Annotated[str, typer.Option("--from", metavar="HH:MM")],
    closes: Annotated[str, typer.Option("--to", metavar="HH:MM", help="When the models are to serve again.")],
    zone: Annotated[str, typer.Option("--tz", metavar="ZONE", help="Such as Europe/Berlin.")],
    lead: Annotated[
        str, typer.Option(metavar="DURATION", help="How long before --to the jobs must be gone.")
    ] = "10m",
    grace: GraceOption = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Make or replace a schedule, and say which models its window would stop."""
    request = {
        "name": name,
        "nodes": split_commas(nodes),
        "days": days,
        "opens": opens,
        "closes": closes,
        "zone": zone,
        "lead": lead,
        "grace": grace,
        "force": force,
    }
    schedule = connect(config, admin, token_file).post("/slurm/schedules", request)
    if as_json:
        show_json(schedule)
        return
    show(f"{name}: {schedule['detail']}")
    for node, why in schedule["refused"].items():
        show(one_line(f"As things are, {node} would not be lent: {why}"))
    for model, harm in schedule["stops"].items():
        show(one_line(f"In the window, {model} {harm}"))
    if not schedule["stops"]:
        show("As things are, it would stop no model.")


@app.command("list")
def list_schedules(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List the schedules."""
    found = connect(config, admin, token_file).get("/slurm/schedules")
    if as_json:
        show_json(found)
        return
    rows = (
        [s["name"], ",".join(s["nodes"]), s["days"], s["opens"], s["closes"], s["zone"], s["detail"]]
        for s in found
    )
    show_table(["SCHEDULE", "NODES", "DAYS", "FROM", "TO", "ZONE", "DETAIL"], rows, empty="No schedules.")


@app.command()
def delete(
    name: NameArgument,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Open no more windows. Nodes that are lent now still come back when theirs ends."""
    deleted = connect(config, admin, token_file).delete(f"/slurm/schedules/{segment(name)}")
    if as_json:
        show_json(deleted)
    else:
        show(one_line(f"{name} is deleted"))
