"""`SlurmCluster`: has each machine converge on its setup, side by side."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import slurm as calls
from llmgw.proto.calls import Ref
from llmgw.workflows.operation import Operation, cancellable

AGAIN_AFTER = 15.0
DOWNLOAD_AGAIN_AFTER = 600.0
"""A wrong digest costs a whole download each time. `containers on` clears the error, and so ends the wait."""
TAKEN_WITHIN = 30.0
AT_ONCE = 1000
"""Temporal fails a workflow that has 2,000 activities pending."""
_FILES = "/files"


@workflow.defn
class SlurmCluster(Operation):
    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._working: dict[str, asyncio.Task[None]] = {}
        self._tried: dict[str, tuple[str, float]] = {}

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            intent = await self.read(calls.READ_SLURM)
            await self.step(intent.words)
            if intent.ended and await self.finish(intent.generation, intent.words):
                return
            goals = intent.behind | ({_FILES: " ".join(intent.needs_files)} if intent.needs_files else {})
            self._tried = {name: tried for name, tried in self._tried.items() if name in goals}
            for name, goal in goals.items():
                last, at = self._tried.get(name, (None, 0.0))
                free = name not in self._working and len(self._working) < AT_ONCE
                wait = DOWNLOAD_AGAIN_AFTER if name == _FILES and intent.files_failed else AGAIN_AFTER
                if free and (goal != last or workflow.time() >= at + wait):
                    work = (
                        self.on_server(calls.FETCH_CONTAINERS, intent)
                        if name == _FILES
                        # The machine gets its setup from the agent API, so the munge key never enters this history.
                        else self.on_node(name, calls.CONVERGE_SLURM, ref, TAKEN_WITHIN)
                    )
                    self._working[name] = asyncio.create_task(self._attempt(name, goal, work))
            await self.wait(AGAIN_AFTER if goals else None, "Try the machines that are behind")
            await self.renew_if_long()

    def busy(self) -> bool:
        # A new run tries every machine at once. With this many, that alone would fill its history, without end.
        return bool(self._working) or len(self._tried) > 50

    async def _attempt(self, name: str, goal: str, work: Coroutine[Any, Any, None]) -> None:
        # A machine's report says what went wrong there.
        with suppress(ActivityError):
            await work
        self._tried[name] = (goal, workflow.time())
        del self._working[name]
        self.stale = True
