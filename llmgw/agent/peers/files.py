"""Fetches a node's files, and tells a server which of them other nodes can fetch here."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from math import inf

from llmgw.agent.peers.download import Download, Experience
from llmgw.agent.peers.held import HeldSets
from llmgw.agent.peers.uploads import Uploads
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.clients.files import FileSources
from llmgw.host.network import address_towards
from llmgw.proto import agent_api
from llmgw.proto.address import Address
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.files import Blob, OnTransfer, Transfer
from llmgw.proto.peers import Offer, Origin
from llmgw.security.credentials import Credentials
from llmgw.util.errors import LlmgwError
from llmgw.util.tasks import off_loop, pause

log = logging.getLogger(__name__)

LOOK_EVERY = 30.0
OFFER_AGAIN_AFTER = 3600.0
"""Even with no change, since the store may have been restored from a backup."""


class NodeFiles:
    """Brings sets of files into this node's cache, and offers them to other nodes."""

    def __init__(self, config: AgentConfig, cache: Cache, servers: Callable[[], list[str]]) -> None:
        """`servers` gives their addresses, the best first."""
        self._config, self._cache, self._addresses = config, cache, servers
        self._credentials = Credentials(config.pki_dir)
        self._held = HeldSets(cache, config.data_dir / "sets.json")
        self._experience = Experience()
        self.uploads = Uploads(cache, self._held, self._credentials, self._servers)
        self._unreported: Counter[Origin] = Counter()
        self._counting = threading.Lock()
        self._offered, self._offered_at = Offer(), -inf
        self._on_change: Callable[[], object] = lambda: None

    def _servers(self) -> FileSources:
        return FileSources(self._addresses(), self._credentials)

    @property
    def _port(self) -> int | None:
        address = self.uploads.address
        return address.port if address else None

    def fetch(self, blobs: Iterable[Blob], what: str, on_transfer: OnTransfer) -> None:
        """Has sound copies of the files in the cache. It reads those that are here to be sure."""
        wanted = [blob for _, blob in sorted({blob.sha256: blob for blob in blobs}.items())]
        if not wanted:
            return
        try:
            with self._held.fetching(wanted):
                if missing := self._cache.verify(wanted, on_transfer):
                    self._download(wanted, missing, what, on_transfer)
        finally:
            self._on_change()

    def _download(self, wanted: list[Blob], missing: list[Blob], what: str, on_transfer: OnTransfer) -> None:
        total, done = sum(blob.size for blob in missing), 0
        meter = Meter(what, total, on_transfer)
        with closing(self._servers()) as servers:
            for blob in missing if self._config.cache_dir else ():
                # This may be the server's own cache. It could not repair a file whose lock this node held.
                with_heartbeats(partial(servers.wait_for, blob), meter.beat)
        download = Download(wanted, self._servers, self._credentials, self._experience, self._port)

        def tell(one: Transfer) -> None:
            words = f"{what} from {download.source}" if download.source else what
            on_transfer(Transfer(what=words, done=done + one.done, total=total))

        def wait() -> None:
            meter.done = sum(map(self._cache.held, missing))
            meter.beat()

        try:
            # One download of a set at a time, since a node has one place in the set's chains.
            with self._cache.space_for(missing, what), self._cache.lock(download.files, wait):
                for blob in missing:
                    self._cache.write_twice(blob, partial(download.read, blob), tell)
                    done += blob.size
        finally:
            download.close(whole=done == total)
            with self._counting:
                self._unreported += download.received

    async def keep_offering(self) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        self._on_change = lambda: loop.call_soon_threadsafe(changed.set)
        with closing(self.uploads):
            await self._keep_offering(changed)

    async def _keep_offering(self, changed: asyncio.Event) -> None:
        complaint = None
        while True:
            try:
                await off_loop(self.offer)
                complaint = None
            except (LlmgwError, OSError, UnicodeError, RuntimeError) as error:
                if complaint != str(error):
                    log.info("cannot offer this node's files to other nodes yet: %s", complaint := str(error))
            await pause(changed, LOOK_EVERY)

    def offer(self) -> None:
        """Listens, and tells a server of any change."""
        if self._config.peer_port:
            # Other nodes are sent to the address that the server sees.
            host = address_towards(Address.parse(self._addresses()[0]))
            if self.uploads.address is None or self.uploads.address.host != host:
                self.uploads.listen(host, self._config.peer_port)
                self._offered_at = -inf
        offer = Offer(sets=self._held.whole(), port=self._port)
        with self._counting:
            received = self._unreported.copy()
        if received or offer != self._offered or time.monotonic() - self._offered_at > OFFER_AGAIN_AFTER:
            with closing(self._servers()) as servers:
                servers.ask(agent_api.OFFER, offer.model_copy(update={"received": dict(received)}))
            self._offered, self._offered_at = offer, time.monotonic()
            with self._counting:
                self._unreported -= received
