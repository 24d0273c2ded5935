"""`MaintainNode`: one node's turn in a roll or a repair."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import turns as calls
from llmgw.proto.calls import Ref
from llmgw.proto.turns import CheckOrder, Order, Script, ScriptEnd, ScriptFate, Step, StepEnd, TurnStatus
from llmgw.util.readable import format_duration
from llmgw.workflows.operation import Operation, cancellable, reason
from llmgw.workflows.waiting import ask_until_done

T = TypeVar("T")

ANSWER_MARGIN = 120.0
"""Beyond a script's own time limit, which the node keeps."""
LAST_CHANCE = 30.0
"""A timer also runs out while the control plane is down. This one starts only once it is up."""
RESET_WITHIN = 900.0
CHECK_WITHIN = 1800.0
SETTLE_WITHIN = 120.0
"""Fabric Manager and the links of a fabric come up some time after the agent."""
CHECK_AGAIN_AFTER = 3.0
RETURN_WITHIN = 300.0


class _Failed(Exception):
    """A step has failed, and with it the turn."""

    def __init__(self, why: str, script: ScriptFate | None = None) -> None:
        self.why, self.script = why, script


class _Overtaken(Exception):
    """The turn was cancelled, and may have been begun again."""


@workflow.defn
class MaintainNode(Operation):
    """Empties a node, runs a script or resets GPUs there, reboots it, checks it and returns it.

    The end of each step is in the store, so a new run skips what is done. The store ends the turn with its last
    step, or with the first that fails.
    """

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._node = ref.subject.partition("/")[0]
        self._turn = TurnStatus(generation=0, words="")

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            await self._refresh()
            await self._if_due("drain", self._drain)
            await self._if_due("script", self._run_script)
            await self._if_due("reset", self._reset)
            await self._if_due("reboot", self._reboot)
            await self._if_due("check", self._check)
            await self._if_due("check script", self._run_check_script)
            await self._if_due("return", self._return)
            if self._turn.ended and not self.stale:
                return

    async def _drain(self, order: Order) -> None:
        """The turn's claim has started a `DrainNode`, which also waits for Slurm's jobs."""
        while self._turn.waits_for:
            await self.renew_if_long()
            is_stuck = self._turn.silent or self._turn.held
            await self.step(f"draining: {self._turn.waits_for}" if is_stuck else "draining")
            limit = self._turn.work.reboot_timeout
            if not self._turn.silent:
                await self._wait(order)
            elif not await self._wait_until(order, lambda: not self._turn.silent, limit):
                raise _Failed(
                    f"it was not heard from for {format_duration(limit)}, while it was being drained"
                )

    async def _run_script(self, order: Order) -> None:
        await self._run(order, self._turn.work.script)

    async def _reset(self, order: Order) -> bool:
        """Gives whether the node must be rebooted as well."""
        await self.step("resetting its sick GPUs")
        end = await self._answer(order, self.on_node(self._node, calls.RESET_GPUS, order), RESET_WITHIN)
        why = end.reboot_because if end else f"the reset gave no answer in {format_duration(RESET_WITHIN)}"
        if why:
            self.note(f"a reset is not enough: {why}")
        return bool(why)

    async def _reboot(self, order: Order) -> None:
        """Only a new boot id counts. The node may be gone before it has answered, and is then asked again."""
        limit = self._turn.work.reboot_timeout
        await self.step("rebooting")
        await self.run_task(order, self._ask_to_reboot(order))
        if not await self._wait_until(order, lambda: not self._turn.waits_for, limit):
            raise _Failed(
                f"it was not back {format_duration(limit)} after the reboot: {self._turn.waits_for}"
            )

    async def _ask_to_reboot(self, order: Order) -> None:
        await self.on_node(self._node, calls.REBOOT, order)

    async def _check(self, order: Order) -> None:
        await self.step("checking")
        work = self._turn.work
        patient_until = workflow.time() + (SETTLE_WITHIN if work.reboot or work.reset else 0)
        while True:
            check = self.on_node(self._node, calls.CHECK_NODE, CheckOrder(gpus=self._turn.gpus))
            if (checked := await self._answer(order, check, CHECK_WITHIN)) is None:
                raise _Failed(f"its check gave no answer in {format_duration(CHECK_WITHIN)}")
            if not (problems := "; ".join(checked.problems)[:1500]):
                break
            if workflow.time() >= patient_until:
                raise _Failed(f"its check failed: {problems}")
            await self.step(f"checking again, as its GPUs have only just started: {problems}")
            await self._wait(order, CHECK_AGAIN_AFTER)
        for note in checked.notes:
            self.note(note)
        await self._wait_for_the_store(order, "checking", SETTLE_WITHIN)

    async def _run_check_script(self, order: Order) -> None:
        await self._run(order, self._turn.work.check)

    async def _return(self, order: Order) -> None:
        """Its claim went with the end of the step before. A node that was lent must take jobs again."""
        await self._wait_for_the_store(order, "returning", RETURN_WITHIN)

    async def _run(self, order: Order, script: Script | None) -> None:
        assert script
        work, doing = self._turn.work, f"running {script.name}"
        await self.step(doing)
        gives_up = workflow.time() + work.script_timeout + ANSWER_MARGIN
        ask = partial(self.on_node, self._node, calls.RUN_SCRIPT, order)
        answers = await self._ask(
            ask_until_done(ask, lambda: not self._turn.runs_script, work.script_timeout)
        )
        while not answers:
            left = gives_up - workflow.time()
            if self._turn.silent:
                await self.step(f"{doing}, but the node has gone silent")
                limit = min(left, work.reboot_timeout)
                goes_on = await self._wait_until(order, lambda: bool(answers) or not self._turn.silent, limit)
            else:
                await self.step(doing)
                goes_on = await self._wait_until(order, lambda: bool(answers) or self._turn.silent, left)
            if not goes_on:
                why = f"the outcome of {script.name} is unknown, since the node does not answer"
                raise _Failed(why, "unanswered")
        if why := _fault_of(answers[0], script, work.script_timeout):
            raise _Failed(why, "lost earlier" if answers[0].inherited else "ended")

    async def _if_due(self, step: Step, take: Callable[[Order], Awaitable[bool | None]]) -> None:
        if (order := self._turn.order) is None or order.step != step:
            return
        end = StepEnd(node=self._node, order=order)
        try:
            self._go_on_with(order)
            if await take(order):
                end = StepEnd(node=self._node, order=order, needs_reboot=True)
        except _Failed as failed:
            end = StepEnd(node=self._node, order=order, error=failed.why, script=failed.script)
        except ActivityError as error:
            end = StepEnd(node=self._node, order=order, error=f"the step `{step}` failed: {reason(error)}")
        except _Overtaken:
            pass  # The store ignores the end of a step that is no longer due.
        await self.run_task(None)
        await self.local_activity(calls.END_STEP, end)
        await self._refresh()

    async def _answer(self, order: Order, ask: Coroutine[Any, Any, T], limit: float) -> T | None:
        """None if the node has given none in time."""
        answers = await self._ask(ask)
        return answers[0] if await self._wait_until(order, lambda: bool(answers), limit) else None

    async def _ask(self, ask: Coroutine[Any, Any, T]) -> list[T]:
        """Gives the list that the answer will be put in."""
        answers: list[T] = []

        async def job() -> None:
            answers.append(await ask)

        await self.run_task(object(), job())
        return answers

    async def _wait_for_the_store(self, order: Order, doing: str, limit: float) -> None:
        await self.step(f"{doing}: {self._turn.waits_for}" if self._turn.waits_for else doing)
        if not await self._wait_until(order, lambda: not self._turn.waits_for, limit):
            raise _Failed(f"{self._turn.waits_for}, even after {format_duration(limit)}")

    async def _wait_until(self, order: Order, condition: Callable[[], bool], limit: float) -> bool:
        for seconds in (limit, LAST_CHANCE):
            ends = workflow.time() + seconds
            while not condition() and (left := ends - workflow.time()) > 0:
                await self._wait(order, left)
        return condition()

    async def _wait(self, order: Order, at_most: float | None = None) -> None:
        # Not whenever the history is long, since a new run starts the step's time limit afresh.
        if self.overdue():
            await self.renew()
        await self.wait(at_most, "Give up")
        await self._refresh()
        self._go_on_with(order)

    def _go_on_with(self, order: Order) -> None:
        if self._turn.order != order:
            raise _Overtaken
        if self._turn.removed:
            raise _Failed("it was removed")

    async def _refresh(self) -> None:
        self._turn = await self.read(calls.READ_TURN)
        self.facts = self._turn.facts


def _fault_of(end: ScriptEnd, script: Script, limit: float) -> str:
    if end.outcome == "unknown":
        return (
            f"the outcome of {script.name} is unknown: it was started, and the machine went down or killed it "
            "before its end was recorded"
        )
    if end.outcome == "timed out":
        return f"{script.name} was stopped after {format_duration(limit)}"
    if end.status < 0:
        return f"{script.name} was ended by signal {-end.status}"
    return f"{script.name} ended with exit status {end.status}" if end.status else ""
