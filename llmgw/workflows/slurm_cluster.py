"""`SlurmCluster`: has each machine converge on its desired setup, side by side."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError

from llmgw.proto import slurm_calls as calls
from llmgw.proto.calls import Ref
from llmgw.proto.slurm_calls import ClusterStatus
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
    """Keeps Slurm set up on its machines, from `slurm enable` until the last of them has left."""

    @workflow.init
    def __init__(self, ref: Ref) -> None:
        super().__init__(ref)
        self._working: dict[str, asyncio.Task[None]] = {}
        self._tried: dict[str, tuple[str, float]] = {}
        """By machine, or `_FILES`: the goal of the last attempt, and when that ended."""

    @workflow.run
    @cancellable
    async def run(self, ref: Ref) -> None:
        while True:
            cluster = await self._update_settings()
            self.facts = cluster.facts
            await self.step(cluster.words)
            if cluster.ended and await self.finish(cluster.generation, cluster.words):
                return
            self._download_containers(cluster)
            await self._converge_machines(cluster)
            unfinished = cluster.behind or cluster.needs_files
            await self.wait(AGAIN_AFTER if unfinished else None, "Try the machines that are behind")
            await self.renew_if_long()

    async def _update_settings(self) -> ClusterStatus:
        """Takes the steps that need no machine. Each changes what the machines are to do."""
        while True:
            cluster = await self.read(calls.READ_SLURM)
            if cluster.files_lost:
                step = calls.RECOVER_FILES
            elif cluster.can_turn_off:
                step = calls.TURN_SLURM_OFF
            elif cluster.can_change_key:
                step = calls.CHANGE_MUNGE_KEY
            elif cluster.can_load_pyxis:
                step = calls.LOAD_PYXIS
            elif cluster.hardware_applied:
                step = calls.CONFIRM_HARDWARE
            else:
                return cluster
            await self.local_activity(step, self.ref)
            await self.renew_if_long()

    def _download_containers(self, cluster: ClusterStatus) -> None:
        goal = " ".join(cluster.needs_files)
        if not goal:
            self._tried.pop(_FILES, None)
        elif self._is_due(_FILES, goal, DOWNLOAD_AGAIN_AFTER if cluster.files_failed else AGAIN_AFTER):
            self._start(_FILES, goal, self.on_server(calls.FETCH_CONTAINERS, cluster))

    async def _converge_machines(self, cluster: ClusterStatus) -> None:
        self._tried = {id: tried for id, tried in self._tried.items() if id in cluster.behind or id == _FILES}
        due = [id for id, digest in cluster.behind.items() if self._is_due(id, digest, AGAIN_AFTER)]
        if due:
            await self.local_activity(calls.GRANT_FILES, self.ref)
        for id in due[: max(AT_ONCE - len(self._working), 0)]:
            # The machine gets its setup from the agent API, so the munge key never enters this history.
            self._start(
                id, cluster.behind[id], self.on_node(id, calls.CONVERGE_SLURM, self.ref, TAKEN_WITHIN)
            )

    def _is_due(self, name: str, goal: str, again_after: float) -> bool:
        last, at = self._tried.get(name, (None, 0.0))
        return name not in self._working and (goal != last or workflow.time() >= at + again_after)

    def _start(self, name: str, goal: str, work: Coroutine[Any, Any, None]) -> None:
        async def attempt() -> None:
            # A machine's report says what went wrong there.
            with suppress(ActivityError):
                await work
            self._tried[name] = (goal, workflow.time())
            del self._working[name]
            self.stale = True

        self._working[name] = asyncio.create_task(attempt())

    def busy(self) -> bool:
        # A new run tries every machine at once. With this many, that alone would fill its history, without end.
        return bool(self._working) or len(self._tried) > 50
