"""`RollNodes`: gives each node its turn, rack by rack, and stops at the first that fails."""

from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import WorkflowAlreadyStartedError

from llmgw.proto import rolls as calls
from llmgw.proto.calls import Ref
from llmgw.proto.turns import turn_ref
from llmgw.proto.workflows import KINDS, REVISION, subject_of, summary
from llmgw.workflows.operation import Operation, cancellable

LOOK_EVERY = 5.0


@workflow.defn
class RollNodes(Operation):
    """Starts a `MaintainNode` child for each node, as the roll's limit and the models' needs allow.

    Each turn records its end in the store and outlives its parent, so the roll can renew at any time.
    """

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            await self.renew_if_long()
            roll = await self.read(calls.READ_ROLL)
            self.facts = roll.facts
            if roll.to_collect:
                await self.local_activity(calls.COLLECT_TURNS, ref)
            elif roll.next:
                await self._give_turn(roll.next)
            elif not roll.ended:
                await self.step(roll.words)
                await self.wait(LOOK_EVERY if roll.held_back else None)
            elif await self.finish(
                roll.generation,
                roll.words,
                failed=roll.failed,
                cancelled=roll.cancelled,
                call=calls.FINISH_ROLL,
            ):
                return

    async def _give_turn(self, node: str) -> None:
        if not await self.local_activity(calls.BEGIN_TURN, node):
            return
        turn = turn_ref(node, calls.OWNER)
        subject = subject_of(turn)
        with suppress(WorkflowAlreadyStartedError):
            await workflow.start_child_workflow(
                turn.kind,
                turn,
                id=turn.id,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
                cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
                memo={REVISION: KINDS[turn.kind].revision},
                static_summary=summary(turn, subject),
            )
