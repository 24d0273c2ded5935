"""The server's half of `node upgrade`."""

import time

from llmgw.activities.control.operations import read_intent
from llmgw.activities.support import implements, in_thread
from llmgw.control.cluster import Cluster
from llmgw.control.upgrades import requests, rolling, trials
from llmgw.proto import upgrades as calls
from llmgw.proto.calls import Outcome, Ref
from llmgw.proto.upgrades import (
    Batch,
    CopyResult,
    Fetch,
    FetchError,
    Rack,
    Release,
    Selection,
    TrialError,
    TrialStatus,
    UpgradeStatus,
)
from llmgw.store import upgrades


class Upgrades:
    """The activities of `UpgradeNodes` that run on a server."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._store = cluster.store

    @implements(calls.READ_UPGRADE)
    async def read_upgrade(self, ref: Ref) -> UpgradeStatus:
        return await read_intent(self._store, ref, rolling.status)

    @implements(calls.READ_RACKS)
    async def read_racks(self, _: Ref) -> list[Rack]:
        return await self._store.read(rolling.racks_left)

    @implements(calls.SELECT_NODES)
    async def select_nodes(self, batch: Batch) -> Selection:
        return await self._store.write(rolling.select, batch)

    @implements(calls.FETCH_RELEASE, give_up_after=4)
    async def fetch_release(self, fetch: Fetch) -> None:
        roll, cache = await self._store.read(upgrades.of_run, fetch.run), self._cluster.cache
        if roll:
            release = await in_thread(lambda tell: requests.obtain(cache, fetch.platform, roll.source, tell))
            await self._store.write(rolling.pin, fetch, release)

    @implements(calls.NOTE_FETCH_ERROR)
    async def note_fetch_error(self, failed: FetchError) -> None:
        await self._store.write(rolling.note_fetch_error, failed)

    @implements(calls.BEGIN_COPIES)
    async def begin_copies(self, batch: Batch) -> dict[str, Release]:
        return await self._store.write(rolling.begin_copies, batch)

    @implements(calls.NOTE_COPY)
    async def note_copy(self, result: CopyResult) -> None:
        await self._store.write(rolling.note_copy, result)

    @implements(calls.BEGIN_TRIAL)
    async def begin_trial(self, batch: Batch) -> None:
        await self._store.write(trials.begin, batch, time.time())

    @implements(calls.JUDGE_TRIAL)
    async def judge_trial(self, _: Ref) -> TrialStatus | None:
        return await self._store.write(trials.judge, self._cluster.config.timings, time.time())

    @implements(calls.NOTE_TRIAL_ERROR)
    async def note_trial_error(self, failed: TrialError) -> None:
        await self._store.write(trials.note_error, failed)

    @implements(calls.FINISH_UPGRADE)
    async def finish_upgrade(self, outcome: Outcome) -> bool:
        return await self._store.write(rolling.finish, outcome)
