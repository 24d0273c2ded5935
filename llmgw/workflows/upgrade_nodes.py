"""`UpgradeNodes`: rolls a release over the fleet, rack by rack."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from llmgw.proto import upgrades as calls
from llmgw.proto.calls import Call, In, Ref
from llmgw.proto.upgrades import (
    Batch,
    CopyResult,
    Fetch,
    FetchError,
    Release,
    Selection,
    TrialError,
    TrialStage,
    TrialStatus,
    UpgradeStatus,
    Verdict,
)
from llmgw.workflows.operation import Operation, cancellable, reason

TAKEN_WITHIN = 60.0
OFFERS = 3
"""More than one, since the time also runs out while the control plane is down."""
CHECK_COPIES_EVERY = 10.0
CHECK_TRIAL_EVERY = 1.0


class _Ended(Exception):
    """No node is left to upgrade, or one has failed, or an operator has cancelled the rest."""


@workflow.defn
class UpgradeNodes(Operation):
    """Upgrades the nodes. Several copy the release together, and only one at a time switches to it.

    Each step records its outcome in the store, so a new run skips what is done.
    """

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._status = UpgradeStatus(generation=0, words="")
        self._trial: TrialStatus | None = None

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            try:
                await self._refresh()
                await self._finish_trial()  # One that an earlier run began.
                for rack in await self.local_activity(calls.READ_RACKS, ref):
                    for batch in rack.batches:
                        await self._fetch_release(batch)
                        for node in await self._copy_release(batch):
                            await self._begin_trial(batch, node)
                            await self._finish_trial()
            except _Ended:
                if await self._end():
                    return

    async def _fetch_release(self, batch: Batch) -> None:
        """To the server, once for each platform."""
        while platforms := (await self._select(batch)).to_fetch:
            fetch = Fetch(run=batch.run, platform=platforms[0])
            await self.run_task(fetch, self._fetch(fetch))
            await self._report(batch.rack, f"preparing the release for {fetch.platform}")
            await self._wait()

    async def _fetch(self, fetch: Fetch) -> None:
        try:
            await self.on_server(calls.FETCH_RELEASE, fetch)
        except ActivityError as error:
            await self.local_activity(calls.NOTE_FETCH_ERROR, FetchError(run=fetch.run, error=reason(error)))

    async def _copy_release(self, batch: Batch) -> list[str]:
        """Gives the nodes that have it. One that goes away meanwhile is not waited for."""
        releases = await self.local_activity(calls.BEGIN_COPIES, batch)
        await self.run_task(batch, self._copy_to_each(batch, releases))
        while (selection := await self._select(batch)).copying:
            await self._report(batch.rack, f"copying the release to {', '.join(selection.copying)}")
            await self._wait(CHECK_COPIES_EVERY, "Check that the nodes are still there")
        await self.run_task(None)
        return selection.copied

    async def _copy_to_each(self, batch: Batch, releases: Mapping[str, Release]) -> None:
        await asyncio.gather(*(self._copy_to(batch, node, release) for node, release in releases.items()))

    async def _copy_to(self, batch: Batch, node: str, release: Release) -> None:
        failure = None
        for _ in range(OFFERS):
            try:
                await self.on_node(node, calls.COPY_RELEASE, release, TAKEN_WITHIN)
                failure = None
                break
            except ActivityError as error:
                failure = reason(error)
                if not isinstance(error.cause, ActivityTimeout):
                    break
        await self.local_activity(calls.NOTE_COPY, CopyResult(run=batch.run, node=node, error=failure))
        self.stale = True

    async def _begin_trial(self, batch: Batch, node: str) -> None:
        await self.local_activity(calls.BEGIN_TRIAL, batch.model_copy(update={"nodes": [node]}))

    async def _finish_trial(self) -> None:
        """The node's guard rolls it back unless it is told in time to keep the release."""
        self._trial = await self.local_activity(calls.JUDGE_TRIAL, self.ref)
        # Again if the new agent falls ill before it has kept the release, or if the trial is repeated.
        while trial := self._trial:
            verdict = Verdict(attempt=trial.switch.attempt)
            await self._wait_while(trial, "restarting", partial(self._tell, calls.TRY_RELEASE, trial.switch))
            await self._wait_while(trial, "watching")
            await self._wait_while(trial, "sound", partial(self._tell, calls.KEEP_RELEASE, verdict))
        await self.run_task(None)
        await self._refresh()

    async def _wait_while(
        self,
        trial: TrialStatus,
        stage: TrialStage,
        work: Callable[[TrialStatus], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        """Does `work` once, and drops it if the trial moves on first."""
        while (now := self._trial) and now.switch == trial.switch and now.stage == stage:
            await self.run_task((trial.switch.attempt, stage), work(trial) if work else None)
            await self._report(now.rack, now.words)
            await self._wait(CHECK_TRIAL_EVERY, f"Look at {now.node} again")
            self._trial = await self.local_activity(calls.JUDGE_TRIAL, self.ref)

    async def _tell(self, call: Call[In, None], argument: In, trial: TrialStatus) -> None:
        """With no time limit: the trial has its own, and an agent that is restarting takes nothing for a while."""
        try:
            await self.on_node(trial.node, call, argument)
        except ActivityError as error:
            failed = TrialError(attempt=trial.switch.attempt, error=reason(error))
            await self.local_activity(calls.NOTE_TRIAL_ERROR, failed)

    async def _select(self, batch: Batch) -> Selection:
        selection = await self.local_activity(calls.SELECT_NODES, batch)
        await self._refresh()
        await self.renew_if_long()
        return selection

    async def _refresh(self) -> None:
        """Raises `_Ended`, though never in the middle of a trial."""
        self._status = await self.read(calls.READ_UPGRADE)
        self.notes, self.facts = self._status.notes, self._status.facts
        if self._status.ended:
            raise _Ended

    async def _wait(self, at_most: float | None = None, until: str = "") -> None:
        await self.renew_if_long()
        await self.wait(at_most, until)
        if self.stale:
            await self._refresh()

    async def _report(self, rack: str | None, doing: str) -> None:
        place = f"rack {rack}" if rack else "no rack"
        step = f"{place}: {doing} ({self._status.words})"
        await self.step(f"cancelled, once this has ended: {step}" if self._status.cancelling else step)

    async def _end(self) -> bool:
        status = self._status
        await self.run_task(None)
        # The notes are stored with a step.
        await self.step(status.words)
        return await self.finish(
            status.generation,
            status.words,
            failed=status.failed,
            cancelled=status.cancelled,
            call=calls.FINISH_UPGRADE,
        )
