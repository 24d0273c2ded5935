"""The activities that end a GPU's fault."""

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref, Seen
from llmgw.proto.names import Sentence

FEATURE = "gpu faults"


def accept_ref(node: str) -> Ref:
    return Ref(id=f"accept-gpus/{node}", kind="AcceptGpus", subject=node)


class GpusFound(Message):
    """What a node has after it has accepted its GPUs."""

    gpus: int = Field(ge=0, le=64)
    faults: list[Sentence] = Field(max_length=64)


READ_ACCEPTANCE: Call[Ref, Seen] = Call("read_acceptance", "Read the request", Seen)
ACCEPT_GPUS: Call[Ref, GpusFound] = Call("accept_gpus", "Take the present GPUs as healthy", GpusFound)
