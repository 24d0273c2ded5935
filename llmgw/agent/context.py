"""What a node's activities and its reports share."""

import asyncio
import os
from collections.abc import Iterable

from llmgw import __version__
from llmgw.agent.installs import Installs
from llmgw.agent.peers.files import NodeFiles
from llmgw.agent.runners import Runners
from llmgw.agent.storage import Storage
from llmgw.artifacts.cache import Cache
from llmgw.clients.servers import KnownServers
from llmgw.host.inventory import Inventory
from llmgw.host.network import management_address
from llmgw.host.own_unit import is_own_unit
from llmgw.host.upgrade.releases import Releases
from llmgw.host.upgrade.trial import Trials
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.onboarding import INSTALL_ROOT
from llmgw.proto.ports import PortRange
from llmgw.proto.reports import Gpu, ShardReport
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.slurm_queue import Queue
from llmgw.proto.weights import ServedWeights
from llmgw.security.credentials import Credentials
from llmgw.util.errors import LlmgwError
from llmgw.util.files import private_dir


class AgentContext:
    """Holds the parts of a node that its activities and its reports share, and fetches files for them."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.credentials = Credentials(config.pki_dir)
        self.credentials.reserve_space()
        self.cache = Cache(config.cache_dir or private_dir(config.data_dir / "cache"))
        self.runners = Runners(config.data_dir)
        self.runner_ports = PortRange.parse(config.runner_ports)
        self.installs = Installs(config.data_dir)
        self.storage = Storage(config.data_dir, None if config.cache_dir else self.cache.root)
        self.cache.make_private()
        if not config.cache_dir:
            self.cache.space.evict = self.storage.free_up
        self.servers = KnownServers(config.servers, config.servers_file)
        self.server = config.servers[0]
        """The one that last took a report."""
        self.files = NodeFiles(config, self.cache, lambda: self.servers.starting_with(self.server))
        self.trials = Trials(Releases(INSTALL_ROOT))
        bundle = self.trials.releases.running()
        self.release = bundle or __version__
        self.setup = os.environ.get("LLMGW_SETUP", "")[:256]
        """Set by the unit that `node add` writes."""
        self.upgradable = bool(bundle and self.setup)
        self.own_unit = is_own_unit()
        self.inventory = Inventory(config, self._engine_pids)
        self.runs_script = False
        self.slurm: SlurmReport | None = None
        self.slurm_queue: Queue | None = None
        self.slurm_requeues: int | None = None
        self.changed = asyncio.Event()
        """Set to have the next report sent at once."""

    @property
    def gpus(self) -> list[Gpu]:
        return self.inventory.state.gpus

    def _engine_pids(self) -> list[int]:
        try:
            return pids_of(self.runners.reports().values())
        except (LlmgwError, OSError):
            # The reporter says why. Until then, no memory in use is taken to be free.
            return []

    def address(self) -> str:
        return management_address(self.config, self.server)

    def make_room(self, size: int, what: str) -> None:
        self.storage.make_room(size, what)

    def fetch_weights(self, model: str, weights: ServedWeights, on_transfer: OnTransfer) -> None:
        self.fetch(weights.all_blobs, f"{model}'s weights", on_transfer)
        self.storage.note_weights(model, (blob.sha256 for blob in weights.all_blobs))

    def fetch(self, blobs: Iterable[Blob], what: str, on_transfer: OnTransfer) -> None:
        """Has sound copies of the files in this node's cache. It reads those that are here to be sure."""
        wanted = list(blobs)
        with self.storage.fetching([blob.sha256 for blob in wanted]):
            self.files.fetch(wanted, what, on_transfer)


def pids_of(shards: Iterable[ShardReport]) -> list[int]:
    return [shard.status.pid for shard in shards if shard.status and shard.status.pid]
