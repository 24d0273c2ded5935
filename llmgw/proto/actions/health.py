"""Sick GPUs."""

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import DEADLINE, GRACE, NODES
from llmgw.proto.actions.maintenance import SomeNodes
from llmgw.proto.slurm import Started
from llmgw.proto.units import Duration


class RepairNodes(SomeNodes):
    """The nodes to repair, and how long their replicas and jobs may take to leave."""

    grace: Duration | None = None
    deadline: Duration | None = None


REPAIR = Action(
    "repair",
    "POST /nodes/repair",
    "admin",
    RepairNodes,
    Started,
    "Drain nodes whose GPUs have a fault, reset those or reboot, check the nodes and return them.",
    about="It begins at once on all of them, whatever `health` in server.yaml says.",
    inputs=[NODES, GRACE, DEADLINE],
    command="repair",
    follows=True,
)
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
