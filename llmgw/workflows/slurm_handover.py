"""`SlurmHandover`: lends one node to Slurm and takes it back. `slurm/phases.py` has the table of its phases."""

from dataclasses import replace
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import slurm_calls as calls
from llmgw.proto.calls import Call, Ref
from llmgw.proto.slurm_calls import Confirmation, HandoverStatus
from llmgw.proto.slurm_node import DesiredState
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable, history_is_long, reason
from llmgw.workflows.waiting import ask_until_done

AGAIN_AFTER = 5.0
CHECK_EVERY = 3600.0
"""Only in case the report that ends a wait never comes."""


def _summary(desired: DesiredState) -> str:
    if desired.want == "open":
        return "Resume it in Slurm"
    if desired.requeue:
        return "Drain it in Slurm, and requeue its jobs"
    if desired.want == "closed":
        return "Drain it in Slurm, and let its jobs run on"
    return "Drain it in Slurm, and wait for its last job and its GPU memory"


@workflow.defn
class SlurmHandover(Commanded):
    """Takes one node round from llmgw to Slurm and back, for as long as it is one of Slurm's nodes.

    Each step returns at once if the node is not at that step. So a new run skips what is done, and a lend and a
    reclaim can reverse each other at any point.
    """

    _node: HandoverStatus

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref, calls.HANDLE_HANDOVER_SIGNAL)

    @workflow.signal
    def lend(self, request: Any = None, *_: Any) -> None:
        """As `llmgw ctl slurm lend`. Takes nothing, or `{"reason": "…"}`."""
        self.command("lend", request)

    @workflow.signal
    def reclaim(self, request: Any = None, *_: Any) -> None:
        """As `llmgw ctl slurm reclaim`. Takes nothing, or `{"reason": "…"}`."""
        self.command("reclaim", request)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        await self._look()
        while not await self._has_left_slurm():
            await self._wait_for_a_lend()
            await self._empty_of_replicas()
            await self._open_to_slurm()
            await self._stay_lent()
            await self._close_and_wait_for_jobs()
            await self._return_to_llmgw()

    async def _wait_for_a_lend(self) -> None:
        while self._node.phase == "llmgw":
            await self._wait_for("a lend")

    async def _empty_of_replicas(self) -> None:
        """The planner moves them, because of the claim that the lend has made."""
        while self._node.phase == "lending" and not self._node.can_open:
            if self._node.starves:
                await self._write(calls.CALL_OFF_LEND)
            elif self._node.must_ask_for("closed"):
                await self._write(calls.CLOSE_NODE)
            elif self._node.replicas:
                await self._wait_for(
                    f"its replicas to move; see the workflow `drain/{self.ref.subject}/slurm`"
                )
            else:
                await self._wait_for("the node to be fit for jobs")

    async def _open_to_slurm(self) -> None:
        while self._node.phase == "lending" and self._node.can_open:
            if self._node.must_ask_for("open"):
                await self._write(calls.OPEN_NODE)
            elif self._node.is_open:
                await self._write(calls.MARK_LENT)
            else:
                await self._wait_for("the node to confirm that it takes jobs")

    async def _stay_lent(self) -> None:
        """A hold, a drain or a fault closes a lent node to new jobs for as long as that lasts."""
        while self._node.phase == "lent":
            if self._node.must_ask_for("closed"):
                await self._write(calls.CLOSE_NODE)
            elif self._node.must_ask_for("open"):
                await self._write(calls.OPEN_NODE)
            else:
                await self._wait_for(
                    "a reclaim, or the end of its window" if self._node.until else "a reclaim"
                )

    async def _close_and_wait_for_jobs(self) -> None:
        """The reclaim itself has stored the desired state. Only the node's confirmation of it ends the wait."""
        while self._node.phase == "reclaiming" and self._node.may_have_jobs:
            if self._node.must_ask_for("ours"):
                await self._write(calls.APPLY_DEADLINE)
            else:
                await self._wait_for("the node to confirm that its last job is gone")

    async def _return_to_llmgw(self) -> None:
        if self._node.phase == "reclaiming" and not self._node.may_have_jobs:
            await self._write(calls.MARK_RETURNED)

    async def _has_left_slurm(self) -> bool:
        while self._node.phase is None:
            await self.run_task(None)
            if await self.end_or_wait(self._node):
                return True
            await self._look()
        return False

    async def _look(self) -> None:
        """Reads the store, and deals with the two things that can come at any step."""
        self._node = await self.refresh(calls.READ_HANDOVER)
        if self._node.new_hardware:
            await self._write(calls.TAKE_UP_HARDWARE)
        elif self._node.window_ended:
            await self._write(calls.END_WINDOW)

    async def _write(self, step: Call[Ref, None]) -> None:
        await self.local_activity(step, self.ref)
        await self._look()

    async def _wait_for(self, what: str) -> None:
        """Meanwhile the node is sent any desired state that it has yet to confirm."""
        node = self._node
        # A take-back can last for days, and work in hand prevents a renewal. The node carries on meanwhile.
        if node.desired is None or node.confirmed or history_is_long():
            await self.run_task(None)
        else:
            await self.run_task(node.desired.number, self._send(node.desired))
        self.facts = {"Waiting for": what} | node.facts
        await self.end_or_wait(node, "The window ends, or a deadline comes")
        await self._look()

    async def _send(self, desired: DesiredState) -> None:
        node, apply = self.ref.subject, replace(calls.APPLY_STATE, summary=_summary(desired))
        while True:
            try:
                await ask_until_done(
                    lambda: self.on_node(node, apply, desired), lambda: not self._node.under_way, CHECK_EVERY
                )
                break
            except ActivityError as error:
                # Only the node's word moves the phase on, so there is nothing to do but ask again.
                self.note(reason(error))
                self.stale = True
                await workflow.sleep(AGAIN_AFTER, summary="Ask the node again")
        await self.local_activity(calls.RECORD_CONFIRMATION, Confirmation(node=node, number=desired.number))
