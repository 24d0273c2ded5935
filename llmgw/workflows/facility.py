"""`Facility`: takes holds and releases as signals."""

from typing import Any

from temporalio import workflow

from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import READ_FACILITY
from llmgw.workflows.commanded import Commanded
from llmgw.workflows.operation import cancellable


@workflow.defn
class Facility(Commanded):
    """Gives a facility's systems one fixed workflow id to signal, whether or not the domain is held yet."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)

    @workflow.signal
    def hold(self, request: Any = None, *_: Any) -> None:
        """Takes `{"domain": "rack:r1", "reason": "…", "drain": true}`, and optionally `grace` and `deadline`."""
        self.command("hold", request)

    @workflow.signal
    def release(self, request: Any = None, *_: Any) -> None:
        """Takes `{"domain": "rack:r1"}`."""
        self.command("release", request)

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            await self.end_or_wait(await self.refresh(READ_FACILITY))
