"""Writes the request log and keeps it within its bounds. The store itself is only read."""

import asyncio
import logging
import shutil
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection

from llmgw.config.request_log import RequestLogSettings
from llmgw.proto.log_batch import LogBatch
from llmgw.store import clock, holders, keys
from llmgw.store.database import Store
from llmgw.store.request_log import moving, rows, trimming
from llmgw.store.request_log.rows import Sender
from llmgw.store.snapshot import remove_database

log = logging.getLogger(__name__)

FORGET_EVERY = 3600.0
CLOCK_AHEAD = 86400.0
LEAVES_FREE = 2**30
"""With less than this on the store's disk, the log stops growing."""
LEAST_ROWS = 100_000
"""It grows to this on any disk."""


def _senders(db: Connection, digests: Collection[str]) -> dict[str, Sender]:
    owners = keys.owners(db, digests)
    named = holders.of_accounts(db, {owner.account for owner in owners.values() if owner.account})
    return {
        digest: Sender(named.get(owner.account or "", ""), owner.name) for digest, owner in owners.items()
    }


class LogKeeper:
    """Stores gateways' batches in the request log, and deletes its oldest rows."""

    def __init__(self, store: Store, settings: RequestLogSettings) -> None:
        self._store = store
        self._settings = settings
        self._forgot_at = time.monotonic()
        self._rows_that_fit: int | None = None

    async def take(self, batch: LogBatch) -> None:
        if self._settings.max_rows:
            senders = await self._store.read(_senders, {entry.key for entry in batch.entries})
            await self._store.request_log.write(rows.add, batch.entries, senders, batch.gaps)

    async def tidy(self) -> None:
        requests, bounds = self._store.request_log, await self._bounds()
        met = 0
        # A short part meets one bound. New rows may keep the log a little over, so this does not wait for none.
        while met < len(bounds) and (due := await requests.read(trimming.due, bounds)) is not None:
            if await requests.write(trimming.remove, due) < trimming.AT_ONCE:
                met += 1
        emptied = met and not await requests.read(trimming.count)
        if emptied or (
            time.monotonic() - self._forgot_at > FORGET_EVERY and await requests.read(rows.exists)
        ):
            await self._forget_names(bounds.since)

    async def _forget_names(self, since: float) -> None:
        requests, self._forgot_at = self._store.request_log, time.monotonic()
        while True:
            unused = await requests.read(trimming.unused_sources)
            await requests.write(trimming.forget, unused, since)
            if len(unused) < trimming.AT_ONCE:
                return

    async def _bounds(self) -> trimming.Bounds:
        settings = self._settings

        def times(db: Connection) -> tuple[float, float]:
            # If this server's clock has gone back, it is not the gateways' that are ahead.
            latest = time.time() - min(clock.lead(db, settings.keep), 0.0) + CLOCK_AHEAD
            return max(clock.before(db, settings.keep), 0.0), latest

        most = min(settings.max_rows, await self._room() or settings.max_rows)
        return trimming.Bounds(*await self._store.read(times), most, settings.max_strangers)

    async def _room(self) -> int | None:
        """How many rows fit, if the disk is nearly full. SQLite gives new rows the space of deleted ones."""
        folder = Path(self._store.place).parent
        if self._store.shared or shutil.disk_usage(folder).free >= LEAVES_FREE:
            self._rows_that_fit = None
        elif self._rows_that_fit is None:
            self._rows_that_fit = max(await self._store.request_log.read(trimming.count), LEAST_ROWS)
            log.warning(
                "%s is nearly full, so the request log keeps only %d rows", folder, self._rows_that_fit
            )
        return self._rows_that_fit

    async def take_over(self, file: Path) -> None:
        """After a move to PostgreSQL, copies the log that SQLite had, newest first, and then deletes its file."""
        if not self._store.shared or not file.exists():
            return
        with closing(Store(file, migrate=False)) as old:
            before, lacking = None, await old.read(moving.every_gap)
            while (page := await old.read(moving.page, before))[0]:
                await self._store.request_log.write(rows.add, *page, lacking)
                before, lacking = page[0][-1].id.decode(), []
        await asyncio.to_thread(remove_database, file)
