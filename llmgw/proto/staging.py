"""`apply --stage`: copying a model's weights to nodes before a replica needs them."""

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref, Seen
from llmgw.proto.names import EngineName
from llmgw.proto.weights import ServedWeights


def stage_ref(model: str) -> Ref:
    return Ref(id=f"stage/{model}", kind="StageWeights", subject=model)


class StageIntent(Seen):
    """Which weights `StageWeights` is to copy."""

    model: str
    version: int | None = None
    """None when the model is gone, or has no weights."""
    cancelled: bool = False


class StageTargets(Message):
    """The nodes that could run a model with one engine."""

    model: str
    version: int
    engine: EngineName
    nodes: list[str]


class Delivery(Message):
    """Tells a node to fetch a model's weights."""

    model: str
    weights: ServedWeights


READ_STAGE: Call[Ref, StageIntent] = Call("read_stage", "Read which weights to stage", StageIntent)
CHOOSE_TARGETS: Call[StageIntent, list[StageTargets]] = Call(
    "choose_targets", "Find the nodes that could run the model", list[StageTargets]
)
PREPARE_STAGE: Call[StageTargets, Delivery] = Call("prepare_stage", "Download the weights", Delivery)
STAGE_WEIGHTS: Call[Delivery, None] = Call("stage_weights", "Copy the weights")
