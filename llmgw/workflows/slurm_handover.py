"""`SlurmHandover`: llmgw → lending → lent → reclaiming → llmgw, for one node."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import slurm as calls
from llmgw.proto.calls import Ref
from llmgw.proto.slurm import Confirmation
from llmgw.proto.slurm_node import DesiredState
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable, history_is_long, reason

AGAIN_AFTER = 5.0


@workflow.defn
class SlurmHandover(Commanded):
    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref, calls.OBEY_HANDOVER_SIGNAL)

    @workflow.signal
    def lend(self, request: Any = None, *_: Any) -> None:
        self.command("lend", request)

    @workflow.signal
    def reclaim(self, request: Any = None, *_: Any) -> None:
        self.command("reclaim", request)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            handover = await self.refresh(calls.READ_HANDOVER)
            # A take-back can last for days, and work in hand prevents a renewal. The node carries on meanwhile.
            desired = None if history_is_long() else handover.posture
            await self.run_task(desired and desired.number, self._assume(desired) if desired else None)
            if await self.end_or_wait(handover, "The window ends, or the deadline comes"):
                return

    async def _assume(self, desired: DesiredState) -> None:
        node = self.ref.subject
        while True:
            try:
                await self.on_node(node, calls.APPLY_STATE, desired)
                break
            except ActivityError as error:
                # Only the node's word moves the phase on, so there is nothing to do but ask again.
                self.note(reason(error))
                self.stale = True
                await workflow.sleep(AGAIN_AFTER, summary="Ask the node again")
        await self.local_activity(calls.RECORD_CONFIRMATION, Confirmation(node=node, number=desired.number))
