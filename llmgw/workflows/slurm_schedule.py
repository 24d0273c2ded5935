"""`SlurmSchedule`: sleeps on a durable timer until its window's next edge."""

from temporalio import workflow

from llmgw.proto.calls import Ref
from llmgw.proto.slurm_calls import RUN_SCHEDULE
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable


@workflow.defn
class SlurmSchedule(Commanded):
    """Lends a schedule's nodes when its window opens. Each node's handover ends its own lend."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            schedule = await self.refresh(RUN_SCHEDULE)
            if await self.end_or_wait(schedule, "The window opens or closes"):
                return
