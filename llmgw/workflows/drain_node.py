"""`DrainNode`: one owner's drain of one node, up to the node's own word that it is empty."""

from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from llmgw.proto import maintenance as calls
from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import DrainOutcome, DrainStatus
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable, reason
from llmgw.workflows.waiting import growing_pause

TAKEN_WITHIN = 10.0
ASK_AGAIN_AFTER = 5.0


@workflow.defn
class DrainNode(Commanded):
    """Waits until a node is empty, and has it confirm that.

    The planner chooses each move. This wakes it when the grace or the deadline comes.
    """

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._node = ref.subject.partition("/")[0]
        self._last_found = ""
        self._asking_since: float | None = None

    @workflow.signal
    def cancel(self, request: Any = None, *_: Any) -> None:
        """As `llmgw ctl uncordon`."""
        self.command("cancel", request)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            drain = await self._wait_until_empty()
            unconfirmed = drain.unconfirmed
            if drain.to_confirm and not unconfirmed:
                unconfirmed, may_pass = await self._ask_the_node()
                if may_pass and not drain.past_deadline:
                    await self._wait_for_the_node(unconfirmed)
                    continue
            elif unconfirmed and self._last_found:
                # Going silent does not take back what it said.
                unconfirmed += f", and it last had {self._last_found}"
                if not drain.past_deadline:
                    await self.step(f"waiting for {self._node} to confirm that it is empty: {unconfirmed}")
                    await self.wait_until(drain.due, "The deadline comes")
                    continue
            if await self._end(drain, unconfirmed):
                return

    async def _wait_until_empty(self) -> DrainStatus:
        """By the store. It also returns when the drain is called off."""
        while not (drain := await self.refresh(calls.READ_DRAIN)).ended:
            await self.step(drain.words)
            await self.wait_until(drain.due, "The grace ends, or the deadline comes")
        return drain

    async def _ask_the_node(self) -> tuple[str, bool]:
        """Why the node does not confirm, if it does not, and whether that is worth waiting for."""
        try:
            leftovers = await self.on_node(self._node, calls.CONFIRM_EMPTY, self.ref, TAKEN_WITHIN)
        except ActivityError as error:
            # A machine whose driver has failed is the very one that is drained for repair.
            return reason(error), isinstance(error.cause, ActivityTimeout)
        self._last_found = ", ".join(leftovers.found[:8])
        if self._last_found:
            return f"it still has {self._last_found}", True
        return "", False

    async def _wait_for_the_node(self, why: str) -> None:
        await self.step(f"waiting for {self._node} to confirm that it is empty: {why}")
        await self.renew_if_long()
        self._asking_since = self._asking_since or workflow.time()
        await self.wait(growing_pause(self._asking_since, ASK_AGAIN_AFTER), "Ask the node again")

    async def _end(self, drain: DrainStatus, unconfirmed: str) -> bool:
        if self.commands:
            return False
        words = f"{drain.words}, but has not confirmed that: {unconfirmed}" if unconfirmed else drain.words
        outcome = DrainOutcome(
            id=self.ref.id,
            generation=drain.generation,
            step=words,
            failed=drain.failed,
            cancelled=drain.cancelled,
            unconfirmed=unconfirmed,
        )
        # The notes are stored with a step.
        await self.step(words)
        return await self.finish_with(calls.FINISH_DRAIN, outcome) and not self.commands
