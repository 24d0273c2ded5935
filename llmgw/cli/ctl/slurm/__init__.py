"""`llmgw ctl slurm`."""

from llmgw.cli.ctl.declared import group_app
from llmgw.cli.ctl.slurm import config, schedule, settings, status

app = group_app("slurm", help="Lend nodes to Slurm, and take them back.")
for command in (status.status, settings.nodes, settings.shared, settings.containers):
    app.command()(command)
app.add_typer(schedule.app, name="schedule")
app.add_typer(group_app("slurm", "auto", help="Lend nodes by demand."), name="auto")
app.add_typer(config.app, name="config")
