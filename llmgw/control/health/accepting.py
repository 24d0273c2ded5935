"""Having a node take its present GPUs as healthy."""

from sqlalchemy import Connection

from llmgw.proto.gpu_calls import FEATURE, accept_ref
from llmgw.store import events, nodes, operations
from llmgw.util.errors import Refused


def accept(db: Connection, author: str, id: str) -> str:
    """Gives the operation's id."""
    node = nodes.require(db, id)
    if node.presence != "here":
        raise Refused(f"{id} is {node.presence}; accept its GPUs once its agent reports again")
    if FEATURE not in node.machine.features:
        raise Refused(
            f"the agent of {id} is too old for this; run `llmgw node upgrade {id}`, or on the node "
            "`sudo llmgw doctor --accept-gpus`"
        )
    events.record(db, author, f"accepting the GPUs of {id}", node=id)
    operations.request(db, accept_ref(id), author)
    return accept_ref(id).id
