"""Turning lending by demand on and off."""

from dataclasses import replace

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import NODES, Input
from llmgw.proto.slurm import AutoOn, Started
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.views import Body

AUTO_ON = Action(
    "auto_on",
    "POST /slurm/auto",
    "operator",
    AutoOn,
    AutoSettings,
    "Lend nodes while jobs wait, and take them back when the models need room.",
    about="An option that you leave out returns to its default.",
    inputs=[
        replace(
            NODES, hint="Those that may be lent. Default: all of Slurm's.", argument=False, metavar="A,B"
        ),
        Input(
            "spare_gpus",
            "Spare GPUs",
            "Kept free beyond the recent peak. Default: 7% of it, and at least one more replica.",
            half=True,
            metavar="N",
        ),
        Input("notice", "Notice", "For a job to save its state. Default: 2m.", half=True, metavar="DURATION"),
        Input("cancel_jobs", "Cancel a job that cannot be requeued, rather than wait for its end"),
    ],
    command="slurm auto on",
    dialog=Dialog("/auto-on", "Lend by demand", "Turn on"),
)
AUTO_OFF = Action(
    "auto_off",
    "DELETE /slurm/auto",
    "operator",
    Body,
    Started,
    "Stop lending by demand.",
    about="The nodes that it has lent come back once their jobs have ended.",
    command="slurm auto off",
    dialog=Dialog("/auto-off", "Stop lending by demand", "Turn off"),
)
