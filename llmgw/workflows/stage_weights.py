"""`StageWeights`: copies one model's weights to every node that could run it."""

import asyncio
from collections.abc import Iterator

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import staging as calls
from llmgw.proto.calls import Ref
from llmgw.proto.staging import Delivery, StageIntent
from llmgw.util.readable import count
from llmgw.workflows.operation import Operation, cancellable, reason

AT_ONCE = 64
"""They pass the files on to each other. Where a firewall prevents that, they share the server's link with replicas."""
TAKEN_WITHIN = 60.0


@workflow.defn
class StageWeights(Operation):
    """Copies a model's weights to nodes ahead of time, so that its replicas start sooner."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        # A new run starts with the first node again, so one run must have room for a whole fleet.
        self.most_busy_events *= 2
        self._done = 0
        self._failures: list[str] = []
        self._ended: int | None = None

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            intent = await self.read(calls.READ_STAGE)
            if intent.cancelled:
                return
            await self.run_task(intent.generation, self._stage(intent))
            if self._ended != intent.generation:
                await self.renew_if_long()
                await self.wait()
                continue
            words = "\n".join([f"the weights are on {count(self._done, 'node')}", *self._failures[:10]])
            if await self.finish(intent.generation, words, failed=bool(self._failures)):
                return

    async def _stage(self, intent: StageIntent) -> None:
        self._done, self._failures = 0, []
        try:
            for targets in await self.on_server(calls.CHOOSE_TARGETS, intent):
                await self.step("fetching the weights")
                delivery, nodes = await self.on_server(calls.PREPARE_STAGE, targets), iter(targets.nodes)
                await self.step(f"copying the weights to {count(len(targets.nodes), 'node')}")
                await asyncio.gather(*(self._deliver(delivery, nodes) for _ in range(AT_ONCE)))
        except ActivityError as error:
            self._failures.append(reason(error))
        self._ended = intent.generation

    async def _deliver(self, delivery: Delivery, nodes: Iterator[str]) -> None:
        for node in nodes:
            try:
                await self.on_node(node, calls.STAGE_WEIGHTS, delivery, taken_within=TAKEN_WITHIN)
                self._done += 1
            except ActivityError as error:
                self._failures.append(f"{node}: {reason(error)}")
