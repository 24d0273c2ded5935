"""`RestartReplicas` and `Rebalance`. Both mark replicas, which the planner then replaces, replacement first."""

from temporalio import workflow

from llmgw.proto import replacing as calls
from llmgw.proto.calls import Ref
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable

PLANNER_TAKES = 1.0


@workflow.defn
class RestartReplicas(Commanded):
    """Follows the replicas that `ctl restart` has marked, until their successors serve."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while not await self.end_or_wait(await self.refresh(calls.READ_RESTART)):
            pass


@workflow.defn
class Rebalance(Commanded):
    """Moves one replica of each unevenly spread model, and then the next, until no move would help."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            moves = await self.refresh(calls.READ_REBALANCE)
            if moves.can_move:
                await self.local_activity(calls.CHOOSE_MOVES, ref)
                await workflow.sleep(PLANNER_TAKES, summary="Let the planner place them")
                await self.renew_if_long()
            elif await self.end_or_wait(moves):
                return
