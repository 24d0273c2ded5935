"""Copies the files that are in use from the other servers, so that the death of one takes none with it."""

import asyncio
import logging
import time

from llmgw.control.cluster import Cluster
from llmgw.store import servers
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.tasks import off_loop

log = logging.getLogger(__name__)

EVERY = 5.0
ASK_AGAIN_AFTER = 300.0


class FileCopier:
    """Copies the files that are in use, and that this server lacks, from the other servers."""

    def __init__(self, cluster: Cluster) -> None:
        self._store, self._cache = cluster.store, cluster.cache
        self._asked_at: dict[str, float] = {}

    async def run(self) -> None:
        if not self._store.shared:
            await asyncio.Event().wait()
        while True:
            await asyncio.sleep(EVERY)
            try:
                await off_loop(self.catch_up)
            except Unavailable:
                continue
            except (Refused, OSError) as error:
                log.warning("cannot keep a copy of another server's file: %s", error)

    def catch_up(self) -> None:
        with self._store.reading() as db:
            wanted = servers.files_in_use(db)
        now = time.monotonic()
        self._asked_at = {digest: at for digest, at in self._asked_at.items() if now - at < ASK_AGAIN_AFTER}
        for digest in wanted - self._asked_at.keys():
            if not self._cache.path(digest).exists():
                self._asked_at[digest] = time.monotonic()
                self._cache.pull(digest, f"file {digest[:12]}", lambda _: None)
