"""Keeps the server's cache private, its only copies safe, and its disk's reserve free."""

import asyncio
import logging
import time
from functools import partial

from llmgw.control.cache import pruning
from llmgw.control.cluster import Cluster
from llmgw.proto.files import Blob
from llmgw.store import cache_notes, lost_files
from llmgw.util.errors import LlmgwError
from llmgw.util.tasks import off_loop

log = logging.getLogger(__name__)

EVERY = 5.0
TIDY_EVERY = 30.0


class CacheUpkeep:
    """Tidies the server's cache now and then, and repeats the prunes that other servers were asked for."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._prune_request: bytes | None = None
        self._has_looked = False
        cluster.cache.space.evict = partial(pruning.evict, cluster)
        cluster.cache.on_lost = self._ask_nodes

    def _ask_nodes(self, source: str, blobs: list[Blob]) -> None:
        with self._cluster.store.writing() as db:
            lost_files.add(db, source, blobs)

    async def run(self) -> None:
        due, complaint = 0.0, None
        while True:
            try:
                if self._cluster.store.shared:
                    await off_loop(self.follow_prunes)
                if time.monotonic() >= due:
                    due = time.monotonic() + TIDY_EVERY
                    await off_loop(partial(pruning.tidy, self._cluster))
            except (LlmgwError, OSError, ValueError) as error:
                if str(error) != complaint:
                    log.warning("cannot tidy the cache: %s", complaint := str(error))
            await asyncio.sleep(EVERY)

    def follow_prunes(self) -> None:
        """Prunes this server's cache when `ctl cache prune` has been run on any."""
        with self._cluster.store.reading() as db:
            request = cache_notes.get(db, *pruning.PRUNE_REQUEST)
        if self._has_looked and request != self._prune_request:
            pruning.evict(self._cluster, None)
        self._prune_request, self._has_looked = request, True
