"""Sick GPUs."""

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import NODES
from llmgw.proto.actions.maintenance import SomeNodes
from llmgw.proto.slurm import Started

ACCEPT_GPUS = Action(
    "accept_gpus",
    "POST /nodes/accept-gpus",
    "operator",
    SomeNodes,
    Started,
    "Take the present GPUs of nodes as healthy, after one was replaced, removed or reset.",
    about="Missing GPUs, Xids and ECC errors are forgotten. A fault that the driver still shows stays.",
    inputs=[NODES],
    command="accept-gpus",
    follows=True,
    dialog=Dialog("/accept-gpus", "Accept the present GPUs", "Accept"),
)
