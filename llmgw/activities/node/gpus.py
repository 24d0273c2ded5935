"""Accepting a node's GPUs."""

from llmgw.activities.support import implements
from llmgw.agent.context import AgentContext
from llmgw.proto import gpu_calls as calls
from llmgw.proto.calls import Ref
from llmgw.proto.gpu_calls import GpusFound
from llmgw.util.tasks import off_loop


class Gpus:
    """Changes what this node counts as its healthy GPUs."""

    def __init__(self, context: AgentContext) -> None:
        self._context, self._watch = context, context.inventory.gpus

    @implements(calls.ACCEPT_GPUS, give_up_after=1)
    async def accept_gpus(self, _: Ref) -> GpusFound:
        await off_loop(lambda: self._watch.accept(self._context.runners.ledger.read().held_gpus()))
        gpus = self._context.gpus
        return GpusFound(gpus=len(gpus), faults=[gpu.unusable or "" for gpu in gpus if gpu.fault])
