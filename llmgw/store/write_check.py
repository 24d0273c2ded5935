"""Whether the store takes writes. However often that is asked, it costs one small write every few seconds."""

import asyncio
import logging
import time

from sqlalchemy import Connection

from llmgw.store import counters
from llmgw.store.database import Store
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

FRESH_FOR = 2.0
TIMEOUT = 3.0
FAILURE_COUNTS_FOR = 5.0
"""On a disk that is nearly full, the check's own write can fit where others do not."""


def _touch(db: Connection) -> None:
    # A new value each time, since SQLite leaves out a write that changes nothing.
    counters.put(db, "write_check", time.time_ns())


class WriteCheck:
    """Tells a health check whether the store takes writes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._attempt: asyncio.Task[bool] | None = None
        self._began_at = 0.0

    async def _try(self) -> bool:
        try:
            await self._store.write(_touch)
        except Unavailable as error:
            log.warning("not healthy: %s", error)
            return False
        return True

    async def passes(self) -> bool:
        now = time.monotonic()
        if self._attempt is None or (self._attempt.done() and now - self._began_at >= FRESH_FOR):
            self._attempt, self._began_at = asyncio.create_task(self._try()), now
        attempt = self._attempt
        await asyncio.wait([attempt], timeout=max(self._began_at + TIMEOUT - now, 0))
        now = time.monotonic()
        if now - self._store.write_failed_at < FAILURE_COUNTS_FOR:
            return False
        # A store that is only busy commits others' writes meanwhile. One that is locked does not.
        return attempt.result() if attempt.done() else now - self._store.written_at < TIMEOUT
