"""`Reconcile`: plans whenever the fleet changes."""

from temporalio import workflow

from llmgw.proto import calls
from llmgw.proto.calls import Ref
from llmgw.workflows.operation import Operation, cancellable


@workflow.defn
class Reconcile(Operation):
    """Runs the planner after each change, and when one of its waits ends."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            planned = await self.read(calls.PLAN_AND_COMMIT)
            self._step = planned.summary
            self.show()
            if planned.again_in is None or planned.again_in > 0:
                await self.wait(planned.again_in, "Plan again")
            await self.renew_if_long()
