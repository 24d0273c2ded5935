"""`AcceptGpus`: has a node take its present GPUs as healthy."""

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import gpu_calls as calls
from llmgw.proto.calls import Ref
from llmgw.util.readable import count
from llmgw.workflows.operation import Operation, cancellable, reason

TAKEN_WITHIN = 30.0
"""A node that came back much later might have faults that the operator has never seen."""


@workflow.defn
class AcceptGpus(Operation):
    """Does on a node what `doctor --accept-gpus` does."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            seen = await self.read(calls.READ_ACCEPTANCE)
            await self.step("asking nvidia-smi")
            try:
                found = await self.on_node(ref.subject, calls.ACCEPT_GPUS, ref, TAKEN_WITHIN)
            except ActivityError as error:
                words, failed = f"nothing was accepted: {reason(error)}", True
            else:
                words, failed = f"{ref.subject} has {count(found.gpus, 'GPU')}", bool(found.faults)
                if failed:
                    words += f", but the driver still shows a fault: {'; '.join(found.faults)}"
            if await self.finish(seen.generation, words, failed=failed):
                return
