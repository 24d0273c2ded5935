"""`SlurmHandover`: llmgw → lending → lent → reclaiming → llmgw, for one node."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import slurm as calls
from llmgw.proto.calls import Ref
from llmgw.proto.slurm import Confirmation, HandoverIntent
from llmgw.proto.slurm_node import Posture
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import history_is_long, reason

AGAIN_AFTER = 5.0


@workflow.defn
class SlurmHandover(Commanded):
    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.signal
    def lend(self, *_: Any) -> None:
        self.command("lend")

    @workflow.signal
    def reclaim(self, *_: Any) -> None:
        self.command("reclaim")

    @workflow.run
    async def run(self, ref: Ref) -> None:
        await self.follow(calls.READ_HANDOVER, calls.OBEY_HANDOVER_SIGNAL, self._act)

    async def _act(self, intent: HandoverIntent) -> None:
        # A take-back can last for days, and work in hand prevents a renewal. The node carries on meanwhile.
        posture = None if history_is_long() else intent.posture
        await self.run_task(posture and posture.number, self._assume(posture) if posture else None)

    async def _assume(self, posture: Posture) -> None:
        node = self.ref.subject
        while True:
            try:
                await self.on_node(node, calls.ASSUME_POSTURE, posture)
                break
            except ActivityError as error:
                # Only the node's word moves the phase on, so there is nothing to do but ask again.
                self.note(reason(error))
                self.stale = True
                await workflow.sleep(AGAIN_AFTER)
        await self.local_activity(calls.CONFIRM_POSTURE, Confirmation(node=node, number=posture.number))
