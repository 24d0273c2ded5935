"""The server's half of `node upgrade`."""

import time

from llmgw.activities.support import implements, in_thread
from llmgw.control.cluster import Cluster
from llmgw.control.upgrades import requests, rolling
from llmgw.proto import upgrades as calls
from llmgw.proto.calls import Ref
from llmgw.proto.upgrades import Done, Fetch, Turn
from llmgw.store import upgrades


class Upgrades:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._store = cluster.store

    @implements(calls.READ_UPGRADE)
    async def read_upgrade(self, _: Ref) -> Turn:
        return await self._store.write(rolling.next_turn, self._cluster.config.timings, time.time())

    @implements(calls.NOTE_UPGRADE)
    async def note_upgrade(self, done: Done) -> None:
        await self._store.write(rolling.note, done)

    @implements(calls.FETCH_RELEASE, give_up_after=4)
    async def fetch_release(self, fetch: Fetch) -> None:
        roll, cache = await self._store.read(upgrades.under_way), self._cluster.cache
        if roll and roll.run == fetch.run:
            release = await in_thread(lambda tell: requests.obtain(cache, fetch.platform, roll.source, tell))
            await self._store.write(rolling.pin, fetch, release)
