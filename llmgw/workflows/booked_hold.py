"""`BookedHold`: holds a domain at its time, releases it afterwards, and has the replicas spread again."""

from temporalio import workflow

from llmgw.proto import maintenance as calls
from llmgw.proto.calls import Call, Ref
from llmgw.proto.maintenance import BookingStatus
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable


@workflow.defn
class BookedHold(Commanded):
    """Keeps a hold's times, on durable timers. `HoldDomain` drains the nodes.

    Each step returns at once if the booking is not at that step, so a new run skips what is done.
    """

    _booking: BookingStatus

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            self._booking = await self.refresh(calls.READ_BOOKING)
            await self._when_due("booked", calls.BEGIN_HOLD, "The hold begins")
            await self._when_due("held", calls.END_HOLD, "The hold ends")
            await self._when_due("released", calls.RESTORE_SPREAD, "The nodes are back")
            if self._booking.ended and await self.end_or_wait(self._booking):
                return

    async def _when_due(self, phase: str, step: Call[Ref, None], timer: str) -> None:
        while self._booking.phase == phase:
            if self._booking.is_due:
                await self.local_activity(step, self.ref)
            else:
                await self.end_or_wait(self._booking, timer)
            self._booking = await self.refresh(calls.READ_BOOKING)
