"""`UpgradeNodes`: rolls a release over the fleet. The store says what comes next, and keeps what was done."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from llmgw.proto import upgrades as calls
from llmgw.proto.calls import Call, In, Ref
from llmgw.proto.upgrades import Done, Fetch, Turn, Verdict
from llmgw.workflows.operation import Operation, cancellable, reason

TAKEN_WITHIN = 60.0
OFFERS = 3
"""More than one, since the time also runs out while the control plane is down."""


@workflow.defn
class UpgradeNodes(Operation):
    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            turn = await self.read(calls.READ_UPGRADE)
            self.notes = turn.notes
            await self.run_task((turn.run, turn.key), self._work(turn) if turn.key else None)
            await self.step(turn.step)
            if turn.do not in ("end", "fail"):
                await self.renew_if_long()
                await self.wait(turn.again_in)
            elif await self.finish(
                turn.generation, turn.step, failed=turn.do == "fail", cancelled=turn.cancelled
            ):
                return

    async def _work(self, turn: Turn) -> None:
        if turn.do == "fetch":
            try:
                await self.on_server(calls.FETCH_RELEASE, Fetch(run=turn.run, platform=turn.platform))
            except ActivityError as error:
                await self._note(turn, "", reason(error))
        elif turn.do == "copy":
            copies = turn.copies.items()
            await asyncio.gather(*(self._ask(turn, node, calls.COPY_RELEASE, each) for node, each in copies))
        elif turn.do == "switch" and turn.switch:
            await self._ask(turn, turn.node, calls.TRY_RELEASE, turn.switch)
        elif turn.do == "keep" and turn.switch:
            await self._ask(turn, turn.node, calls.KEEP_RELEASE, Verdict(attempt=turn.switch.attempt))

    async def _ask(self, turn: Turn, node: str, call: Call[In, None], argument: In) -> None:
        failure = None
        for _ in range(OFFERS):
            try:
                failure = None
                # A trial has its own deadline, and an agent that is restarting takes nothing for a while.
                await self.on_node(node, call, argument, TAKEN_WITHIN if turn.do == "copy" else None)
                break
            except ActivityError as error:
                failure = reason(error)
                if not isinstance(error.cause, ActivityTimeout):
                    break
        await self._note(turn, node, failure)

    async def _note(self, turn: Turn, node: str, error: str | None) -> None:
        await self.local_activity(
            calls.NOTE_UPGRADE, Done(run=turn.run, key=turn.key, do=turn.do, node=node, error=error)
        )
        self.stale = True
