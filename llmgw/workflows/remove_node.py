"""`RemoveNode`: empties a node, takes llmgw off its machine, and forgets it."""

from temporalio import workflow
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from llmgw.proto import removal as calls
from llmgw.proto.calls import Ref
from llmgw.workflows.operation import Operation, reason

LOOK_EVERY = 2.0
TAKEN_WITHIN = 30.0


class _Failed(Exception):
    pass


@workflow.defn
class RemoveNode(Operation):
    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._generation = 0

    @workflow.run
    async def run(self, ref: Ref) -> None:
        while True:
            try:
                await self._wait_while("in use")
                await self.local_activity(calls.LEAVE_SLURM, ref)
                await self._wait_while("in use", "in Slurm")
                await self.step("uninstalling")
                uninstalled = await self.on_node(ref.subject, calls.UNINSTALL, ref, TAKEN_WITHIN)
                self.notes = uninstalled.notes
                await self.step("revoking its certificate")
                # The agent is needed up to here. It removes itself when it finds its certificate revoked.
                await self.finish(self._generation, f"{ref.subject} is removed", call=calls.FORGET_NODE)
                return
            except ActivityError as error:
                if isinstance(error.cause, ActivityTimeout):
                    await self.renew_if_long()
                    continue
                words = f"{reason(error)}; {ref.subject} stays drained"
            except _Failed as failed:
                words = str(failed)
            if await self.finish(self._generation, words, failed=True):
                return

    async def _wait_while(self, *states: str) -> None:
        while True:
            removal = await self.read(calls.READ_REMOVAL)
            self._generation = removal.generation
            if removal.state == "called off":
                raise _Failed(removal.words)
            if removal.state not in states:
                return
            await self.step(removal.words)
            await self.renew_if_long()
            await self.wait(LOOK_EVERY)
