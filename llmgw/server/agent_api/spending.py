"""Hears what each gateway has spent of the budgets, and tells it what the others have."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator

from sqlalchemy import Connection

from llmgw.proto.budgets import COUNTS_AT_ONCE, ClusterCount, ClusterCounts, GatewayCounts
from llmgw.security.identity import Role
from llmgw.server.agent_api.guard import Context, Guard, abort_if_invalid, abort_on_error
from llmgw.store import spending
from llmgw.store.database import Store
from llmgw.store.spending import Part
from llmgw.util.tasks import Throttle

HELD_FOR = 10.0
"""A gateway repeats each second what its open requests hold, so one that has died holds nothing for long."""
LEAST_APART = 0.05
"""Between two changes that are sent to one gateway."""
ALL_BACK_IN = 2.0
"""After an outage, the first gateway to return gets no new share until the others have told what they spent."""
REREAD_EVERY = 86400.0
"""Only a reading of all the counts drops those of periods that are over."""

_Name = tuple[str, str]
"""A period and a payer."""


class _Follower:
    """Collects the counts that one worker of a gateway has yet to be sent."""

    def __init__(self) -> None:
        self.unsent: set[_Name] | None = None
        """None if it needs them all."""
        self.changed = asyncio.Event()


class SpendingFeed:
    """Keeps a copy of the store's spending, reading only what has changed, and streams it to gateways."""

    def __init__(self, store: Store, guard: Guard) -> None:
        self._store = store
        self._guard = guard
        self._revision = -1
        self._reread_at = 0.0
        self._first_heard_at: float | None = None
        self._gateways = 1
        self._parts: dict[_Name, dict[str, Part]] = {}
        self._holding: dict[tuple[_Name, str], Part] = {}
        self._followers: set[_Follower] = set()
        self._refreshing = asyncio.Lock()
        self._throttle = Throttle(0.05, longest_wait=0.25)

    async def take(self, body: bytes, context: Context) -> bytes:
        await self._hear(body, context)
        return b""

    async def _hear(self, body: bytes, context: Context) -> str:
        await self._guard.admit(context, Role.GATEWAY)
        async with abort_if_invalid(context), abort_on_error(context):
            told = GatewayCounts.model_validate_json(body)
            await self._store.write(spending.hear, told, time.time())
        return told.source

    def _read(self, db: Connection) -> tuple[int, int, bool, list[Part]] | None:
        """The revision, the number of gateways, whether these are all the parts, and the parts."""
        with self._throttle.working():
            revision = spending.revision(db)
            # A store's revision falls when its database fails over to a replica that was behind.
            whole = revision < self._revision or time.monotonic() >= self._reread_at
            if revision == self._revision and not whole:
                return None
            parts = spending.changed_after(db, -1 if whole else self._revision)
            return revision, max(spending.gateways(db), 1), whole, parts

    async def refresh(self) -> None:
        if not self._followers:
            return
        await self._throttle.turn()
        async with self._refreshing:
            read = await self._store.read(self._read)
            gateways_before, whole, parts = self._gateways, False, list[Part]()
            if read:
                self._revision, self._gateways, whole, parts = read
            if whole:
                self._parts, self._holding, self._reread_at = {}, {}, time.monotonic() + REREAD_EVERY
            changed = {self._keep(part) for part in parts}
            now = time.time()
            lapsed = [part for part in self._holding.values() if abs(now - part.told_at) > HELD_FOR]
            changed.update(self._keep(part._replace(held=0)) for part in lapsed)
            if changed or whole or self._gateways != gateways_before:
                self._announce(None if whole else changed)

    def _keep(self, part: Part) -> _Name:
        name = part.period, part.payer
        self._parts.setdefault(name, {})[part.source] = part
        if part.held:
            self._holding[name, part.source] = part
        else:
            self._holding.pop((name, part.source), None)
        return name

    def _announce(self, changed: set[_Name] | None) -> None:
        for follower in self._followers:
            if changed is None:
                follower.unsent = None
            elif follower.unsent is not None:
                follower.unsent |= changed
            follower.changed.set()

    def _count(self, name: _Name, source: str) -> ClusterCount:
        own = others = held = 0
        for part in self._parts.get(name, {}).values():
            if part.source == source:
                own = part.spent
            else:
                others, held = others + part.spent, held + part.held
        return ClusterCount(*name, own, others, held)

    def _pieces(self, unsent: set[_Name] | None, source: str) -> Iterator[bytes]:
        names = list(self._parts if unsent is None else unsent)
        for start in range(0, len(names) or 1, COUNTS_AT_ONCE):
            counts = [self._count(name, source) for name in names[start : start + COUNTS_AT_ONCE]]
            completes = unsent is None and start + COUNTS_AT_ONCE >= len(names)
            piece = ClusterCounts(gateways=self._gateways, counts=counts, completes=completes)
            yield piece.model_dump_json().encode()

    async def _await_the_others(self) -> None:
        self._first_heard_at = self._first_heard_at or time.monotonic()
        left = self._first_heard_at + ALL_BACK_IN - time.monotonic()
        if left > 0 and await self._store.read(spending.gateways) > 1:
            await asyncio.sleep(left)

    async def follow(self, body: bytes, context: Context) -> AsyncIterator[bytes]:
        # Stored first, so that the caller is among the gateways that it is told of.
        source = await self._hear(body, context)
        self._followers.add(follower := _Follower())
        try:
            async with abort_on_error(context):
                await self._await_the_others()
                await self.refresh()
            while True:
                unsent, follower.unsent = follower.unsent, set()
                follower.changed.clear()
                for piece in self._pieces(unsent, source):
                    yield piece
                await asyncio.sleep(LEAST_APART)
                await follower.changed.wait()
                await self._guard.admit(context, Role.GATEWAY)
        finally:
            self._followers.remove(follower)
