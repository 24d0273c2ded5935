"""Keeps the gateways' table and the nodes' desired state current, built once for all of them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import Connection

from llmgw.proto.agent_api import MAX_MESSAGE, DesiredState
from llmgw.proto.reports import REPORT_EVERY
from llmgw.proto.table_text import TableText
from llmgw.server.agent_api.table_reader import Reading, TableReader
from llmgw.server.silence import LARGE_FLEET
from llmgw.store import claims, lost_files, models, nodes, operations, routes, servers
from llmgw.store.database import Store
from llmgw.util.tasks import Throttle, pause

RECHECK_EVERY = 1.0
CURRENT_FOR = 5.0
"""How long after reading the store a server goes on telling gateways that their table is current."""
SHARE = 0.05
"""Of a core, for building tables. A table that is a moment late does no harm."""


@dataclass(eq=False)
class _Follower:
    """Collects the changes that one connected gateway has yet to be sent."""

    unsent: TableText | None = None
    """The changes that it has yet to get. None if it needs the whole table."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Publisher:
    """Builds the gateways' table and the nodes' desired state from the store, and streams the table's changes."""

    def __init__(self, store: Store, longest_pause: float = REPORT_EVERY) -> None:
        self._longest_pause = longest_pause
        self._store = store
        self._revision = -1
        self._fleet_revision = -1
        self._desired: dict[bool, DesiredState] = {}
        self._addresses: list[str] = []
        self._away: set[str] = set()
        self._reader = TableReader()
        self._last: Reading | None = None
        self._read_at = 0.0
        self._table = TableText()
        self._one_message: bytes | None = None
        self.fits_one_message = True
        """As of the last table that a gateway of release 0.1.0 was sent."""
        self.has_budgets = False
        """Whether a key in that table has one."""
        self._followers: set[_Follower] = set()
        self._throttle = Throttle(SHARE)
        self.stale = store.watch()

    def desired_state(self, node: str) -> DesiredState:
        return self._desired[node in self._away]

    def _read_desired(self, db: Connection) -> None:
        addresses = servers.addresses(db) if self._store.shared else []
        if (revision := operations.revision(db)) != self._fleet_revision or addresses != self._addresses:
            names, lost = models.names(db), lost_files.every(db)
            pace = self._longest_pause if nodes.count(db) > LARGE_FLEET else REPORT_EVERY
            self._desired = {
                away: DesiredState(models=names, away=away, servers=addresses, lost=lost, report_every=pace)
                for away in (False, True)
            }
            self._addresses = addresses
            self._away, self._fleet_revision = set(claims.by_node(db)), revision

    def _read(self, db: Connection) -> Reading:
        with self._throttle.working():
            self._read_desired(db)
            return self._reader.read(db, self._table, self._last)

    async def stored_revision(self) -> int:
        """Its table follows shortly, also where another server made the change."""
        revision = await self._store.read(routes.revision)
        if revision != self._revision:
            self.stale.set()
        return revision

    async def refresh(self) -> None:
        await self._throttle.turn()
        self._last = reading = await self._store.read(self._read)
        self._read_at = time.monotonic()
        text, revision = reading.text, sum(reading.revisions)
        if revision == self._revision and not (text.head or text.routes or text.keys):
            return
        self._revision, self._one_message = revision, None
        if text.head:
            self._table = text
        else:
            self._table.add(text, keep_removals=reading.provisional)
        for follower in self._followers:
            if text.head:
                follower.unsent = None
            elif follower.unsent is not None:
                follower.unsent.add(text, keep_removals=True)
            follower.changed.set()

    @contextmanager
    def _following(self) -> Iterator[_Follower]:
        self._followers.add(follower := _Follower())
        try:
            yield follower
        finally:
            self._followers.remove(follower)

    async def follow(self) -> AsyncGenerator[bytes | None, None]:
        """The pieces of the table and of each change, with an empty change each second.

        None while the table may not be current, so that the caller can still check that its listener may stay.
        """
        with self._following() as follower:
            # The gateway may come from a server that is further on. An older table would revive keys.
            stored = await self.stored_revision()
            while self._revision < stored:
                await pause(follower.changed, RECHECK_EVERY)
                yield None
            sent = -1
            while True:
                text = self._table.copy() if follower.unsent is None else follower.unsent
                follower.unsent, revision = TableText(), self._revision
                current = time.monotonic() - self._read_at < CURRENT_FOR
                if current or revision != sent or text.head or text.routes or text.keys:
                    for piece in text.pieces(revision):
                        yield piece
                else:
                    yield None
                sent = revision
                await pause(follower.changed, RECHECK_EVERY)

    async def follow_whole(self) -> AsyncGenerator[bytes | None, None]:
        """For a gateway of release 0.1.0: each new table in one message, and None now and then."""
        with self._following() as follower:
            sent = None
            while True:
                if self._one_message is None:
                    made = self._table.in_one_message(self._revision, MAX_MESSAGE)
                    self._one_message, self.fits_one_message = made
                    self.has_budgets = b'"budgets":[{' in self._one_message
                table = self._one_message
                yield None if table is sent else table
                sent = table
                await pause(follower.changed, RECHECK_EVERY)
