"""Workflows that report on a standing intent, wake when its times come, and take commands as signals."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import Field
from temporalio import workflow
from temporalio.common import RawValue

from llmgw.proto import maintenance as calls
from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref
from llmgw.proto.maintenance import Signalled, Standing
from llmgw.workflows.operation import Operation

NOTES_KEPT = 20
_MEMO = "unfinished"
_MOST_HANDED_ON = 1_500_000
"""Bytes. Temporal refuses a memo of over 2 MiB."""
S = TypeVar("S", bound=Standing)


class _Unfinished(Message):
    waiting: list[Signalled] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


class Commanded(Operation):
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        earlier = workflow.memo_value(_MEMO, _Unfinished(), type_hint=_Unfinished)
        self._waiting, self.notes = list(earlier.waiting), earlier.notes
        self._received: Counter[str] = Counter()

    def command(self, name: str, argument: Any = None) -> None:
        plain = None if isinstance(argument, bytes | RawValue) else argument
        place = {"run": workflow.info().run_id, "number": self._received[name]}
        self._waiting.append(
            Signalled.model_validate({"to": self.ref, "name": name, "argument": plain} | place)
        )
        self._received[name] += 1
        self.changed()

    def memo(self) -> dict[str, Any]:
        return {_MEMO: _Unfinished(waiting=self._waiting, notes=self.notes)}

    def _can_hand_on(self) -> bool:
        return len(self.memo()[_MEMO].model_dump_json()) < _MOST_HANDED_ON

    def note(self, words: str) -> None:
        if self.notes[-1:] != [words]:
            self.notes = [*self.notes[1 - NOTES_KEPT :], words]

    async def follow(
        self,
        read: Call[Ref, S],
        obey: Call[Signalled, str] = calls.OBEY_SIGNAL,
        act: Callable[[S], Awaitable[None]] | None = None,
    ) -> None:
        while True:
            # One at a time and in order: a hold and then a release must not end as a hold.
            while self._waiting:
                self.note(await self.on_server(obey, self._waiting[0]))
                self._waiting.pop(0)
                # Signals that come faster than they are obeyed must not keep it from renewing.
                if self.overdue() and self._can_hand_on():
                    await self.renew_if_long()
            standing = await self.read(read)
            due = standing.due
            if due is not None and standing.read_at is not None:
                due += workflow.time() - standing.read_at
            if act:
                await act(standing)
            await self.step(standing.words)
            if self._waiting:
                continue
            if standing.ended:
                ended = await self.finish(standing.generation, standing.words, failed=standing.failed)
                if ended and not self._waiting:
                    return
                continue
            await self.renew_if_long()
            await self.wait(None if due is None else max(due - workflow.time(), 0.01))
            if due is not None and workflow.time() >= due:
                await self.local_activity(calls.WAKE_PLANNER, self.ref)
