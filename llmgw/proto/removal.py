"""`node remove --uninstall`: what its workflow's activities exchange."""

from typing import Literal

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Outcome, Ref, Seen
from llmgw.proto.names import Sentence

FEATURE = "uninstall"


def removal_ref(node: str) -> Ref:
    return Ref(id=f"remove/{node}", kind="RemoveNode", subject=node)


class Removal(Seen):
    """What keeps a node from being uninstalled."""

    state: Literal["in use", "in Slurm", "empty", "called off"]
    words: str
    cancelled: bool = False


class Uninstalled(Message):
    """A node's answer once it has begun to remove llmgw."""

    notes: list[Sentence] = Field(max_length=20)
    """What stays on the machine."""


TRACK_REMOVAL: Call[Ref, Removal] = Call(
    "track_removal", "Acknowledge the request, and see what is left on the node", Removal
)
LEAVE_SLURM: Call[Ref, None] = Call("leave_slurm", "Take the node out of Slurm")
UNINSTALL: Call[Ref, Uninstalled] = Call("uninstall", "Uninstall llmgw", Uninstalled)
FORGET_NODE: Call[Outcome, bool] = Call("forget_node", "Revoke the node's certificate", bool)
"""It ends the operation too."""
