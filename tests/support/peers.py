"""A real agent API and the real file code of any number of nodes, in this process, with no Temporal."""

import asyncio
import hashlib
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

from llmgw.agent.peers.files import NodeFiles
from llmgw.artifacts.cache import Cache
from llmgw.control.cluster import Cluster
from llmgw.proto.agent_config import AgentConfig
from llmgw.security import keys
from llmgw.security.credentials import Credentials
from llmgw.security.identity import Identity, Role
from llmgw.server.agent_api.server import AgentApi
from llmgw.server.upstream import Upstream
from llmgw.store import operations
from tests.support import stored
from tests.support.cluster import free_port


class RunningApi:
    """On a thread of its own. No loop reads the store, so `refresh` is what makes a revocation known."""

    def __init__(self, cluster: Cluster):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._open(cluster))

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def _open(self, cluster):
        self._api = AgentApi(cluster, Upstream(cluster.config.temporal))
        await self._api.open()

    def refresh(self):
        self._run(self._api._guard.refresh())

    def close(self):
        if self._thread.is_alive():
            self._run(self._api._server.stop(None))
            self._run(self._api._link.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()


def enrol(cluster, name, folder, **labels):
    """Gives the node a certificate and a row, as `node add` and its first report would."""
    key = keys.new_key()
    with cluster.store.writing() as db:
        issued = cluster.certify(db, Identity(Role.NODE, name), keys.load_key(key).public_key())
        stored.add_node(db, name, labels={f"llmgw.io/{kind}": value for kind, value in labels.items()})
    Credentials(folder / "pki").save(issued, key)


def grant(cluster, nodes, blobs, operation="test"):
    with cluster.store.writing() as db:
        operations.grant(db, operation, list(nodes), {blob.sha256 for blob in blobs})


class Node:
    def __init__(self, name, folder, servers, port):
        self.name, self.cache = name, Cache(folder / "cache")
        self.config = AgentConfig(node=name, servers=servers, data_dir=folder, peer_port=port)
        self.credentials = Credentials(self.config.pki_dir)
        self.told = []
        self.start()

    def start(self):
        self.files = NodeFiles(self.config, self.cache, lambda: self.config.servers)
        self.files.offer()

    def fetch(self, blobs, on_transfer=lambda _: None):
        """The bytes that it has got, by where from."""

        def tell(transfer):
            if transfer.what not in self.told[-1:]:
                self.told.append(transfer.what)
            on_transfer(transfer)

        self.files.fetch(blobs, "weights", tell)
        received = Counter(self.files._unreported)
        self.files.offer()
        return received

    def has(self, blobs):
        for blob in blobs:
            with self.cache.path(blob.sha256).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != blob.sha256:
                    return False
        return True


class Site:
    def __init__(self, cluster, folder, held):
        self.cluster, self._folder, self._held = cluster, folder, held
        self.start_api()

    def start_api(self):
        self.api = RunningApi(self.cluster)
        self._held.callback(self.api.close)

    def node(self, name, servers=None, **labels):
        enrol(self.cluster, name, self._folder / name, **labels)
        node = Node(name, self._folder / name, servers or [self.cluster.config.agent_listen], free_port())
        self._held.callback(lambda: node.files.uploads.close())
        return node


@contextmanager
def site_of(cluster, folder):
    with ExitStack() as held:
        yield Site(cluster, folder, held)
