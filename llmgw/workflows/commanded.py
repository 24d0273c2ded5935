"""The base of the workflows that take operators' commands as signals."""

from collections import Counter
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue

from llmgw.proto import maintenance as calls
from llmgw.proto.calls import STORED, Call, Ref
from llmgw.proto.maintenance import Signalled, Status
from llmgw.workflows.operation import Operation, Unfinished

_LARGEST_MEMO = 1_500_000
"""Bytes. Temporal refuses a memo of over 2 MiB."""
S = TypeVar("S", bound=Status)


class Commanded(Operation):
    """A workflow that takes commands as signals.

    A signal that the sweep sends is in the store already. One from anyone else is run here as a command.
    """

    def __init__(self, ref: Ref, handler: Call[Signalled, str] = calls.HANDLE_SIGNAL) -> None:
        super().__init__(ref)
        self.commands = list(self.earlier.waiting)
        self._handler = handler
        self._received: Counter[str] = Counter()

    def command(self, name: str, argument: Any = None) -> None:
        plain = None if isinstance(argument, bytes | RawValue) else argument
        if not (isinstance(plain, dict) and plain.get(STORED) is True):
            run, number = workflow.info().run_id, self._received[name]
            self.commands.append(Signalled(to=self.ref, name=name, argument=plain, run=run, number=number))
        self._received[name] += 1
        self.changed()

    def unfinished(self) -> Unfinished:
        return Unfinished(waiting=self.commands, notes=self.notes)

    async def refresh(self, read: Call[Ref, S]) -> S:
        """Runs the commands that have come, and reads the store. `due` is then by the workflow's clock."""
        # One at a time and in order: a hold and then a release must not end as a hold.
        while self.commands:
            self.note(await self.on_server(self._handler, self.commands[0]))
            self.commands.pop(0)
            # Signals that come faster than they are run must not keep it from renewing.
            if self.overdue() and len(self.unfinished().model_dump_json()) < _LARGEST_MEMO:
                await self.renew()
        status = await self.read(read)
        self.facts = status.facts
        if status.due is None or status.read_at is None:
            return status
        return status.model_copy(update={"due": status.due + workflow.time() - status.read_at})

    async def end_or_wait(self, status: Status, until: str = "Look again") -> bool:
        """Reports `status`. True if the operation has ended; otherwise it returns when there is news."""
        await self.step(status.words)
        if self.commands:
            return False
        if status.ended:
            ended = await self.finish(
                status.generation, status.words, failed=status.failed, cancelled=status.cancelled
            )
            return ended and not self.commands
        await self.wait_until(status.due, until)
        return False

    async def wait_until(self, due: float | None, until: str) -> None:
        await self.renew_if_long()
        await self.wait(None if due is None else max(due - workflow.time(), 0.01), until)
        if due is not None and workflow.time() >= due:
            await self.local_activity(calls.WAKE_PLANNER, self.ref)
