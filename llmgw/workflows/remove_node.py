"""`RemoveNode`: empties a node, takes llmgw off its machine, and forgets it."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from llmgw.proto import removal as calls
from llmgw.proto.calls import Ref
from llmgw.proto.removal import Removal
from llmgw.workflows.operation import Operation, cancellable, reason
from llmgw.workflows.waiting import growing_pause

LOOK_EVERY = 2.0
TAKEN_WITHIN = 30.0


class _CalledOff(Exception):
    """Ends the wait for a node that is no longer to be removed."""

    def __init__(self, removal: Removal) -> None:
        self.removal = removal


@workflow.defn
class RemoveNode(Operation):
    """Waits for a node's drain, takes it out of Slurm, uninstalls it and revokes its certificate."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            try:
                await self._wait_while("in use")
                await self.local_activity(calls.LEAVE_SLURM, ref)
                await self._wait_while("in use", "in Slurm")
                uninstalling = asyncio.create_task(self._uninstall())
                try:
                    await asyncio.shield(uninstalling)
                except asyncio.CancelledError:
                    # Left half uninstalled, the node would take replicas again.
                    self.note("it was not cancelled, since it had begun to uninstall")
                    await uninstalling
                return
            except ActivityError as error:
                if isinstance(error.cause, ActivityTimeout):
                    await self.renew_if_long()
                    continue
                words, cancelled = f"{reason(error)}; {ref.subject} stays drained", False
            except _CalledOff as off:
                words, cancelled = off.removal.words, off.removal.cancelled
            if await self.finish(self.generation, words, failed=True, cancelled=cancelled):
                return

    async def _uninstall(self) -> None:
        node = self.ref.subject
        await self.step("uninstalling")
        uninstalled = await self.on_node(node, calls.UNINSTALL, self.ref, TAKEN_WITHIN)
        self.notes += uninstalled.notes
        await self.step("revoking its certificate")
        # The agent is needed up to here. It removes itself when it finds its certificate revoked.
        await self.finish(self.generation, f"{node} is removed", call=calls.FORGET_NODE)

    async def _wait_while(self, *states: str) -> None:
        began = workflow.time()
        while True:
            removal = await self.read(calls.TRACK_REMOVAL)
            if removal.state == "called off":
                raise _CalledOff(removal)
            if removal.state not in states:
                return
            await self.step(removal.words)
            await self.renew_if_long()
            await self.wait(growing_pause(began, LOOK_EVERY))
