"""Asks the runners on silent nodes whether they still answer. A dead agent is no reason to replace a replica."""

import asyncio
import logging
from contextlib import suppress

from sqlalchemy import Connection

from llmgw.clients.runners import RunnerClient
from llmgw.control.cluster import Cluster
from llmgw.control.servers import server_id
from llmgw.proto.routes import ReplicaBackend
from llmgw.store import nodes, replicas, servers
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

EVERY = 1.0
TRIES = 2
AT_ONCE = 128


def _in_doubt(db: Connection) -> dict[str, tuple[bool, list[ReplicaBackend]]]:
    """What is recorded of each, and the runners to ask. One that does not serve yet never will without its agent."""
    silent = {id: nodes.require(db, id).machine.address for id in nodes.silent(db)}
    found = {}
    for replica in (replica for node in silent for replica in replicas.on_node(db, node)):
        runners = [
            ReplicaBackend(id=replica.id, node=shard.node, host=silent[shard.node], port=shard.status.port)
            for shard in replica.shards
            if shard.node in silent and shard.status and replica.phase == "serving"
        ]
        found[replica.id] = (replica.answers, runners)
    return found


def _record(db: Connection, answers: dict[str, bool]) -> None:
    # A node may have come back while its runners were being asked.
    for id in answers.keys() & _in_doubt(db).keys():
        replicas.set_answers(db, id, answers[id])


class RunnerProber:
    """Asks the runners on silent nodes whether they still serve, and records the answers."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._turns = asyncio.Semaphore(AT_ONCE)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(EVERY)
            try:
                await self._round()
            except (Unavailable, OSError) as error:
                log.warning("cannot check on silent nodes' replicas: %s", error)

    async def _round(self) -> None:
        store, own = self._cluster.store, server_id(self._cluster.config)
        # Two servers with different views of the network would undo each other's findings every second.
        if doubted := await store.read(lambda db: _in_doubt(db) if servers.leads(db, own) else {}):
            async with RunnerClient(self._cluster.credentials) as runners:
                found = await asyncio.gather(
                    *(self._answers(runners, asked) for _, asked in doubted.values())
                )
            if changed := {id: now for id, now in zip(doubted, found, strict=True) if now != doubted[id][0]}:
                await store.write(_record, changed)

    async def _answers(self, client: RunnerClient, runners: list[ReplicaBackend]) -> bool:
        return bool(runners) and all(await asyncio.gather(*(self._ready(client, each) for each in runners)))

    async def _ready(self, client: RunnerClient, runner: ReplicaBackend) -> bool:
        for _ in range(TRIES):
            with suppress(Unavailable):
                async with self._turns:
                    return (await client.status(runner)).state == "ready"
        return False
