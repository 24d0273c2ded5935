"""Restarts and rebalancing, which both have replicas replaced, replacement first."""

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref
from llmgw.proto.fleet import Keeps
from llmgw.proto.maintenance import Status

REBALANCE = Ref(id="rebalance", kind="Rebalance")


def restart_ref(model: str) -> Ref:
    return Ref(id=f"restart/{model}", kind="RestartReplicas", subject=model)


class Mark(Message):
    """Has the planner replace the replica that carries it."""

    operation: str
    reason: str
    keeps: Keeps = "all"


class Replacing(Message):
    """The intent of a restart or a rebalancing."""

    since: float
    cancelled: bool = False


class RebalanceStatus(Status):
    """How far a rebalancing has got."""

    can_move: bool = False
    """The last moves are over or stuck, and the next can be chosen."""


READ_RESTART: Call[Ref, Status] = Call("read_restart", "Read which replicas are left", Status)
READ_REBALANCE: Call[Ref, RebalanceStatus] = Call("read_rebalance", "Read what is moving", RebalanceStatus)
CHOOSE_MOVES: Call[Ref, None] = Call("choose_moves", "Choose the next replica of each model")
