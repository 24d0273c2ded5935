"""`llmgw ctl slurm`."""

import typer

from llmgw.cli.config import pass_down
from llmgw.cli.ctl.declared import group
from llmgw.cli.ctl.slurm import config, schedule, settings, status

app = typer.Typer(
    cls=group("slurm"),
    help="Lend nodes to Slurm, and take them back.",
    no_args_is_help=True,
    callback=pass_down,
)
for command in (status.status, settings.nodes, settings.shared, settings.containers):
    app.command()(command)
app.add_typer(schedule.app, name="schedule")
app.add_typer(
    typer.Typer(
        cls=group("slurm", "auto"), help="Lend nodes by demand.", no_args_is_help=True, callback=pass_down
    ),
    name="auto",
)
app.add_typer(config.app, name="config")
