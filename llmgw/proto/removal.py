"""`node remove --uninstall`: what its workflow's activities exchange."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Outcome, Ref, Seen

FEATURE = "uninstall"


def removal_ref(node: str) -> Ref:
    return Ref(id=f"remove/{node}", kind="RemoveNode", subject=node)


class Removal(Seen):
    state: Literal["in use", "in Slurm", "empty", "called off"]
    words: str
    cancelled: bool = False


class Uninstalled(Message):
    notes: list[Annotated[str, StringConstraints(max_length=2000)]] = Field(max_length=20)
    """What stays on the machine."""


READ_REMOVAL: Call[Ref, Removal] = Call("read_removal", "Read what is left on the node", Removal)
LEAVE_SLURM: Call[Ref, None] = Call("leave_slurm", "Take the node out of Slurm")
UNINSTALL: Call[Ref, Uninstalled] = Call("uninstall", "Uninstall llmgw", Uninstalled)
FORGET_NODE: Call[Outcome, bool] = Call("forget_node", "Revoke the node's certificate", bool)
"""It ends the operation too."""
