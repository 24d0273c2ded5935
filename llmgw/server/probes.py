"""Asks the runners on silent nodes whether they still answer. A dead agent is no reason to replace a replica."""

import asyncio
import logging
from collections.abc import Set
from contextlib import suppress

from sqlalchemy import Connection

from llmgw.clients.runners import RunnerClient
from llmgw.control.cluster import Cluster
from llmgw.control.servers import server_id
from llmgw.proto.routes import ReplicaBackend
from llmgw.store import nodes, replicas, servers
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

TRIES = 2
AT_ONCE = 128
MOST_LATE = 100
"""If more nodes than this are late, it is likely this server that is slow, and asking them would make it slower."""
Doubts = dict[str, tuple[bool, list[ReplicaBackend]]]


def _in_doubt(db: Connection, late: Set[str] = frozenset()) -> Doubts:
    """What is recorded of each, and the runners to ask. One that does not serve yet never will without its agent."""
    found_nodes = filter(None, (nodes.get(db, id) for id in nodes.silent(db).union(late)))
    silent = {node.id: node.machine.address for node in found_nodes}
    found = {}
    for replica in (replica for node in silent for replica in replicas.on_node(db, node)):
        runners = [
            ReplicaBackend(id=replica.id, node=shard.node, host=silent[shard.node], port=shard.status.port)
            for shard in replica.shards
            if shard.node in silent and shard.status and replica.phase == "serving"
        ]
        found[replica.id] = (replica.answers, runners)
    return found


class RunnerProber:
    """Asks the runners on silent nodes whether they still serve, and records the answers.

    It begins while a node is only late. A machine without power refuses nothing, so asking it takes seconds.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._turns = asyncio.Semaphore(AT_ONCE)
        self.late: Set[str] = frozenset()
        self.looked = asyncio.Event()
        """Set when `late` is new."""
        self._asking: set[str] = set()
        self._found: dict[str, bool] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as rounds:
            while True:
                await self.looked.wait()
                self.looked.clear()
                try:
                    doubted = await self._cluster.store.read(self._to_ask)
                except Unavailable as error:
                    log.warning("cannot check on silent nodes' replicas: %s", error)
                    doubted = {}
                self._found = {id: answers for id, answers in self._found.items() if id in doubted}
                # Side by side, so that a node that hangs delays the verdict on none that fall silent later.
                if due := {id: each for id, each in doubted.items() if id not in self._asking}:
                    self._asking.update(due)
                    rounds.create_task(self._ask(due))

    def record(self, db: Connection) -> None:
        """Only of nodes that are silent now: one may have come back while its runners were being asked."""
        for id, (recorded, _) in _in_doubt(db).items():
            if (answers := self._found.get(id, recorded)) != recorded:
                replicas.set_answers(db, id, answers)

    def _to_ask(self, db: Connection) -> Doubts:
        # Two servers with different views of the network would undo each other's findings every second.
        if not servers.leads(db, server_id(self._cluster.config)):
            return {}
        return _in_doubt(db, self.late if len(self.late) <= MOST_LATE else frozenset())

    async def _ask(self, due: Doubts) -> None:
        try:
            async with RunnerClient(self._cluster.credentials) as runners:
                found = await asyncio.gather(*(self._answers(runners, asked) for _, asked in due.values()))
            self._found = self._found | dict(zip(due, found, strict=True))
            if any(self._found[id] != recorded for id, (recorded, _) in due.items()):
                await self._cluster.store.write(self.record)
        except (Unavailable, OSError) as error:
            log.warning("cannot check on silent nodes' replicas: %s", error)
        finally:
            self._asking.difference_update(due)

    async def _answers(self, client: RunnerClient, runners: list[ReplicaBackend]) -> bool:
        return bool(runners) and all(await asyncio.gather(*(self._ready(client, each) for each in runners)))

    async def _ready(self, client: RunnerClient, runner: ReplicaBackend) -> bool:
        for _ in range(TRIES):
            with suppress(Unavailable):
                async with self._turns:
                    return (await client.status(runner)).state == "ready"
        return False
