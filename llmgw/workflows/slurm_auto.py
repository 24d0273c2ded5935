"""`SlurmAuto`: lends nodes and takes them back as demand changes. Each node's `SlurmHandover` does the rest."""

from temporalio import workflow

from llmgw.proto.calls import Ref
from llmgw.proto.slurm_calls import ACT_ON_DEMAND, READ_DEMAND
from llmgw.workflows.operation import Operation, cancellable

LOOK_EVERY = 15.0
"""Peaks lapse, and nodes grow idle, with no change that would wake it."""
LEAST_PAUSE = 1.0
"""A busy queue changes all the time, and each look plans the whole fleet."""


@workflow.defn
class SlurmAuto(Operation):
    """Asks the lending policy after each change, and has its decisions carried out, until it is turned off."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            demand = await self.read(READ_DEMAND)
            self.facts = demand.facts
            if demand.ended and await self.finish(demand.generation, demand.words):
                return
            if demand.must_act:
                await self.local_activity(ACT_ON_DEMAND, ref)
            await self.step(demand.words)
            await self.renew_if_long()
            await workflow.sleep(LEAST_PAUSE, summary="Let changes gather")
            await self.wait(LOOK_EVERY, "Look at both demands again")
