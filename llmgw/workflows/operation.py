"""What every workflow shares: it follows an intent in the store, and says how far it has got."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import wraps
from typing import Any, TypeVar, cast

from pydantic import Field, ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from llmgw.proto import calls
from llmgw.proto.base import Message
from llmgw.proto.calls import Call, In, Out, Outcome, Progress, Receipt, Ref, Seen
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.maintenance import Signalled
from llmgw.proto.workflows import KINDS, REVISION, as_markdown
from llmgw.workflows.waiting import ask_until_done

_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=15))
SERVER_HEARTBEAT = timedelta(seconds=20)
NODE_HEARTBEAT = timedelta(seconds=40)
"""Long enough for a machine that stalls. An agent or a server that restarts gives its activities up at once."""
_LONGEST = timedelta(days=7)
_MOST_EVENTS = 500
"""After a restart every history is replayed at once. One that takes over 10 s times out, and is replayed again."""
_MOST_BUSY_EVENTS = 20_000
_MOST_BUSY_BYTES = 30 * 2**20
_MOST_BUSY_SIGNALS = 5000
"""Temporal ends a run at 51,200 events or 50 MiB, and refuses it any signal after the 10,000th."""
NOTES_KEPT = 20
_UNFINISHED = "unfinished"
Op = TypeVar("Op", bound="Operation")
End = TypeVar("End", bound=Outcome)


class Unfinished(Message):
    """What the next run of a workflow cannot find in the store. It is in that run's memo."""

    waiting: list[Signalled] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


def reason(error: ActivityError) -> str:
    """An activity's own words, cut short because a node may send any amount."""
    cause = error.cause
    if isinstance(cause, ActivityTimeout):
        return "its agent does not answer"
    return (cause.message if isinstance(cause, ApplicationError) else str(cause or error))[:2000]


def history_is_long() -> bool:
    info = workflow.info()
    return info.is_continue_as_new_suggested() or info.get_current_history_length() > _MOST_EVENTS


@contextmanager
def _plain_cancellation() -> Iterator[None]:
    """A cancelled activity raises `ActivityError`, which the caller would take for a failure."""
    try:
        yield
    except ActivityError as error:
        if isinstance(error.cause, CancelledError):
            raise asyncio.CancelledError from None
        raise


def _answer_of(node: str, call: Call[In, Out], raw: RawValue | None) -> Out:
    """A node may answer anything. Left to Temporal, an answer that does not parse would block its workflow for ever."""
    if call.gives is None:
        return cast(Out, None)
    with suppress(ValidationError):
        answer: Out = call.gives.model_validate_json(raw.payload.data if raw else b"")
        return answer
    raise ActivityError(
        f"{node} gave an answer to {call.name} that cannot be read; `llmgw node add` gives it this release",
        scheduled_event_id=0,
        started_event_id=0,
        identity=node,
        activity_type=call.name,
        activity_id="",
        retry_state=None,
    )


def cancellable(run: Callable[[Op, Ref], Awaitable[None]]) -> Callable[[Op, Ref], Coroutine[Any, Any, None]]:
    """Has Temporal's cancel do the operation's own. Ending only the workflow would leave the intent in the store."""

    @wraps(run)
    async def guarded(self: Op, ref: Ref) -> None:
        try:
            await run(self, ref)
        except asyncio.CancelledError:
            self.note(await self.local_activity(calls.CANCEL, ref))
            self.show()
            # A run can be asked to cancel only once. The next one reads the store, and ends if that says so.
            await self.renew()

    return guarded


def _fact(label: str, text: str) -> str:
    """Commands between backticks stay code, and all else stays text."""
    parts = re.split(r"(`[^`\n]+`)", text)
    written = "".join(part if index % 2 else as_markdown(part) for index, part in enumerate(parts))
    return f"**{label}:** " + "; ".join(line.strip() for line in written.splitlines())


class Operation:
    """The base of every workflow: reading the store, running activities, reporting progress and renewing."""

    def __init__(self, ref: Ref) -> None:
        self.ref = ref
        self.earlier = workflow.memo_value(_UNFINISHED, Unfinished(), type_hint=Unfinished)
        self.signals = 0
        self.generation = 0
        """That of the intent which it last read."""
        self.most_busy_events = _MOST_BUSY_EVENTS
        self.stale = True
        """The store may hold something that this workflow has not read."""
        self._step = "queued"
        self.notes = list(self.earlier.notes)
        self.facts: dict[str, str] = {}
        self._question: list[FabricSuggestion] = []
        self._reported: Progress | None = None
        self._job: asyncio.Task[None] | None = None
        self._job_key: object = None
        self.show()

    @workflow.signal(name=calls.CHANGED)
    def changed(self, *_: Any) -> None:
        """Like every signal, it takes any arguments: one too many would fail the workflow's task for ever."""
        self.stale = True
        self.signals += 1

    @workflow.query
    def progress(self) -> Progress:
        return Progress(id=self.ref.id, step=self._step, notes=self.notes, question=self._question)

    def note(self, words: str) -> None:
        if self.notes[-1:] != [words]:
            self.notes = [*self.notes[1 - NOTES_KEPT :], words]

    def show(self) -> None:
        """Sets the current details of Temporal's web UI."""
        facts = [("Now", self._step), *self.facts.items(), *(("Note", note) for note in self.notes)]
        workflow.set_current_details("\n\n".join(_fact(label, text) for label, text in facts if text))

    async def step(self, step: str, question: Sequence[FabricSuggestion] = ()) -> None:
        """The store keeps a copy, so that lists need no query each and still read while Temporal is down."""
        self._step, self._question = step, list(question)
        self.show()
        if (progress := self.progress()) != self._reported:
            self._reported = progress
            await self.local_activity(calls.NOTE_STEP, progress)

    async def read(self, call: Call[Ref, Out]) -> Out:
        self.stale = False
        found = await self.local_activity(call, self.ref)
        if isinstance(found, Seen):
            if found.unacknowledged:
                receipt = Receipt(id=self.ref.id, generation=found.generation)
                await self.local_activity(calls.ACKNOWLEDGE, receipt)
            self.generation = found.generation
        return found

    async def finish(
        self,
        generation: int,
        step: str,
        *,
        failed: bool = False,
        cancelled: bool = False,
        call: Call[Outcome, bool] = calls.FINISH,
    ) -> bool:
        """False if the intent has changed since `generation`; the workflow then reads it again."""
        outcome = Outcome(
            id=self.ref.id, generation=generation, step=step, failed=failed, cancelled=cancelled
        )
        return await self.finish_with(call, outcome)

    async def finish_with(self, call: Call[End, bool], outcome: End) -> bool:
        self._step = outcome.step
        self.show()
        await workflow.wait_condition(workflow.all_handlers_finished)
        ended = await self.local_activity(call, outcome)
        self.stale = self.stale or not ended
        return ended

    async def local_activity(self, call: Call[In, Out], argument: In) -> Out:
        """For short work on the store. A local activity saves the round trips through a task queue."""
        with _plain_cancellation():
            result: Out = await workflow.execute_local_activity(
                call.name,
                argument,
                result_type=call.gives,
                start_to_close_timeout=timedelta(seconds=60),
                retry_policy=_RETRY,
                local_retry_threshold=timedelta(seconds=2),
                summary=call.summary,
            )
        return result

    async def on_server(self, call: Call[In, Out], argument: In) -> Out:
        return await self._on(calls.CONTROL_QUEUE, call, argument)

    async def ask_server_until_done(self, call: Call[In, Out], argument: In, at_most: float) -> Out:
        """For an activity that may end with `Waiting`. It runs again whenever this operation is woken."""
        asked_at = self.generation

        async def ask() -> Out:
            nonlocal asked_at
            asked_at = self.generation
            return await self.on_server(call, argument)

        return await ask_until_done(ask, lambda: self.generation != asked_at, at_most)

    async def on_node(
        self, node: str, call: Call[In, Out], argument: In, taken_within: float | None = None
    ) -> Out:
        """Without `taken_within`, it waits for as long as the node is away; whoever gives up changes the intent."""
        unparsed = Call[In, RawValue](call.name, as_markdown(f"{node}: {call.summary}"), RawValue)
        raw = await self._on(calls.node_queue(node), unparsed, argument, taken_within)
        return _answer_of(node, call, raw)

    async def _on(
        self, queue: str, call: Call[In, Out], argument: In, taken_within: float | None = None
    ) -> Out:
        with _plain_cancellation():
            result: Out = await workflow.execute_activity(
                call.name,
                argument,
                result_type=call.gives,
                task_queue=queue,
                start_to_close_timeout=_LONGEST,
                schedule_to_start_timeout=timedelta(seconds=taken_within) if taken_within else None,
                heartbeat_timeout=SERVER_HEARTBEAT if queue == calls.CONTROL_QUEUE else NODE_HEARTBEAT,
                retry_policy=_RETRY,
                summary=call.summary,
            )
        return result

    async def run_task(self, key: object, job: Coroutine[Any, Any, None] | None = None) -> None:
        """Makes `job` the work in hand, unless that is already the work for `key`. Earlier work is cancelled."""
        if key == self._job_key:
            if job:
                job.close()
            return
        if self._job:
            self._job.cancel()
            await asyncio.gather(self._job, return_exceptions=True)
        self._job_key, self._job = key, asyncio.create_task(job) if job else None

    async def wait(self, at_most: float | None = None, until: str = "Look again") -> None:
        """Waits until the store should be read again, the work in hand has ended, or it must be dropped.

        `until` labels the timer in Temporal's web UI.
        """
        try:
            await workflow.wait_condition(
                lambda: self.stale or (self._job is not None and self._job.done()) or self.overdue(),
                timeout=at_most,
                timeout_summary=until,
            )
        except TimeoutError:
            return
        finally:
            if self._job and self._job.done():
                job, self._job = self._job, None
                job.result()

    def busy(self) -> bool:
        return self._job is not None

    def overdue(self) -> bool:
        """Work can wait for ever, as for a node that is away. In the end it is dropped, and begun again."""
        info = workflow.info()
        return (
            info.get_current_history_length() > self.most_busy_events
            or info.get_current_history_size() > _MOST_BUSY_BYTES
            or self.signals > _MOST_BUSY_SIGNALS
        )

    def unfinished(self) -> Unfinished:
        return Unfinished(notes=self.notes)

    async def renew_if_long(self) -> None:
        if self.overdue() or (history_is_long() and not self.busy()):
            await self.renew()

    async def renew(self) -> None:
        """Continues as new. A `changed` that this drops is no loss: the new run begins by reading the store."""
        await self.run_task(None)
        await workflow.wait_condition(workflow.all_handlers_finished)
        memo = {REVISION: KINDS[self.ref.kind].revision, _UNFINISHED: self.unfinished()}
        workflow.continue_as_new(self.ref, memo=memo)
