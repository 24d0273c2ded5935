"""Turns nodes' reports into the store's rows."""

import asyncio
import secrets
import time

from sqlalchemy import Connection

from llmgw.control import installs
from llmgw.control.cluster import Cluster
from llmgw.control.health import faults
from llmgw.control.maintenance import claims as claim_commands
from llmgw.control.maintenance import facility
from llmgw.control.restore import waiting
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm import lines as slurm_lines
from llmgw.control.slurm import queue as slurm_queue
from llmgw.proto import fleet
from llmgw.proto.agent_api import FailedLog
from llmgw.proto.models import Profile
from llmgw.proto.reports import Load, NodeReport, ShardReport
from llmgw.security.identity import Identity
from llmgw.security.keys import Holder
from llmgw.server.agent_api.attendance import Attendance
from llmgw.server.agent_api.loads import Loads
from llmgw.server.silence import steady_clock
from llmgw.store import (
    certificates,
    events,
    labels,
    nodes,
    replica_failures,
    replica_logs,
    replicas,
    routes,
    servers,
)
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import BadInput, LlmgwError, Refused

MOST_STRAYS = 64
WRITERS = 2
"""After a restart every node sends a whole report. Commands and workflows must not queue behind all of them."""
_STORED = ("machine", "load", "engines")
_INCOMPLETE = "the first report on a stream must have every section"


class Intake:
    """Writes nodes' reports to the store: changes at once, and of routine ones as little as will do."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.attendance = Attendance(cluster.config.timings.unreachable_after)
        self._loads = Loads()
        self._fresh: set[str] = set()
        """The nodes that have reported since the last flush."""
        self._turns = asyncio.Semaphore(WRITERS)
        self._waiting: dict[object, str] = {}
        """The node of each report that has yet to be written."""

    async def open_stream(self, holder: Holder) -> str | None:
        """Makes the node's earlier streams void. A server that thaws still holds reports from before it froze."""
        if not self._cluster.store.shared:
            return None
        await self._cluster.store.write(
            servers.open_stream, holder.identity.name, stream := secrets.token_hex(8)
        )
        return stream

    async def take(
        self, holder: Holder, report: NodeReport, *, first: bool, stream: str | None = None
    ) -> None:
        node = holder.identity.name
        self.attendance.hear(node, steady_clock())
        self._fresh.add(node)
        if report.load is not None:
            self._loads.take(node, report.load)
        if first or any(getattr(report, name) is not None for name in report.model_fields_set - {"load"}):
            self._waiting[ticket := object()] = node
            try:
                async with self._turns:
                    await self._write(holder, report, first, stream)
            finally:
                del self._waiting[ticket]

    async def _write(self, holder: Holder, report: NodeReport, first: bool, stream: str | None) -> None:
        node = holder.identity.name
        # An engine that has ended changes the memory in use, and the next plan must know both.
        load = report.load if first else self._loads.latest.get(node)
        await self._cluster.store.write(
            self._store, holder, report.model_copy(update={"load": load}), first, stream
        )
        self._loads.written({node: load} if load else {})
        # The node has waited for this, and the store has the later time.
        self.attendance.hear(node, steady_clock())

    async def take_log(self, node: str, log: FailedLog) -> None:
        def store(db: Connection) -> None:
            replica = replicas.get(db, log.replica)
            if replica is None or node not in replica.nodes or replica.phase in replicas.ACTIVE:
                raise Refused(f"{node} has no failed replica {log.replica}")
            replica_logs.keep(db, replica, node, log.text)

        await self._cluster.store.write(store)

    async def flush(self) -> None:
        """Once a second. What it writes does not grow with the fleet."""
        fresh, self._fresh = self._fresh, set()
        # A node sends nothing while it waits for its answer, and that is not its silence.
        waiting = set(self._waiting.values())
        for node in waiting:
            self.attendance.hear(node, steady_clock())
        if self.attendance.has_news(fresh | waiting):
            loads = self._loads.due(fresh)
            try:
                await self._cluster.store.write(self._store_routine, fresh, waiting, loads)
            except LlmgwError:
                self._fresh |= fresh
                self.attendance.in_doubt = True
                raise
            self._loads.written(loads)

    def _store_routine(
        self, db: Connection, fresh: set[str], waiting: set[str], loads: dict[str, Load]
    ) -> None:
        self.attendance.write(db, fresh | waiting, steady_clock())
        nodes.heard(db, {}, loads)
        for id in sorted(nodes.silent(db) & (fresh - waiting)):
            _mark_present(db, id)

    def _store(
        self, db: Connection, holder: Holder, report: NodeReport, first: bool, stream: str | None
    ) -> None:
        id = holder.identity.name
        # Here as well as at the agent API: a report that was on its way must not bring a removed node back.
        if holder.fingerprint in certificates.revoked(db):
            raise Refused("this certificate is revoked")
        if stream and not servers.is_latest_stream(db, id, stream):
            raise Refused("the node has opened a later stream")
        if first and any(getattr(report, name) is None for name in _STORED):
            raise BadInput(_INCOMPLETE)
        if not waiting.hold_report(db, holder, report, first=first):
            self.apply(db, holder.identity, holder.fingerprint, report, first=first)

    def apply(self, db: Connection, identity: Identity, key: str, report: NodeReport, *, first: bool) -> None:
        id, earlier = identity.name, nodes.get(db, identity.name)
        sections = {name: value for name, value in report if value is not None and name in _STORED}
        if earlier is None and len(sections) < len(_STORED):
            raise BadInput(_INCOMPLETE)
        known = dict(earlier or {}) | sections
        node = nodes.Node(**known | {"id": id, "presence": "here", "key": key, "seen_at": time.time()})
        if earlier and earlier.machine != node.machine:
            slurm_lines.remember(db, id)
        nodes.save(db, node, earlier)
        if earlier is None:
            events.record(db, SYSTEM, f"node {id} joined", node=id)
        elif earlier.presence != "here":
            _mark_present(db, id)
        if earlier is None or earlier.key != node.key:
            certificates.revoke(db, identity, older_than=node.key)
        if earlier is None or (earlier.machine, earlier.engines) != (node.machine, node.engines):
            faults.record_changes(db, id, earlier.machine if earlier else None, node.machine)
            self._machine_changed(db, node)
        if first or report.engines is not None or report.machine is not None:
            installs.ensure(db, self._cluster.config, node)
        if report.health is not None:
            claim_commands.follow_health(db, id, report.health)
        slurm.follow_report(db, id, report.slurm, first=first)
        slurm_queue.follow_report(db, id, report, first=first)
        if report.shards is not None:
            self._store_shards(db, id, report.shards, first)

    @staticmethod
    def _machine_changed(db: Connection, node: nodes.Node) -> None:
        facility.follow_labels(db, node.id, labels.merged(node.machine.labels, labels.of_node(db, node.id)))
        routes.changed(db)
        slurm.follow_node(db, node)

    def _store_shards(self, db: Connection, node: str, shards: dict[str, ShardReport], first: bool) -> None:
        retry = self._cluster.config.timings.replica_retry
        for replica in replicas.on_node(db, node):
            stored = next(shard for shard in replica.shards if shard.node == node).status
            if replica.id not in shards and stored is not None:
                replicas.stop(db, replica.id, f"{node} no longer has it", vanished=True)
            status = shards[replica.id].status if replica.id in shards else None
            if status is not None and status != stored:
                replicas.set_status(db, replica.id, node, status)
            if status is not None and status.state == "failed":
                if replica.phase == "failed":
                    replica_failures.correct_cause(db, replica, status)
                replica_failures.fail(db, replica.id, status.detail, retry, status.failure)
        room = MOST_STRAYS - sum(replica.version == replicas.STRAY for replica in replicas.on_node(db, node))
        for id in [id for id in shards if replicas.get(db, id) is None][:room] if first else ():
            # Left from before the node was removed. It becomes a reservation only to be stopped in good order.
            place = fleet.Shard(node, tuple(shards[id].gpus))
            start = fleet.Start(shards[id].model, replicas.STRAY, Profile(), (place,))
            replicas.stop(db, replicas.reserve(db, start, id), "the cluster has no record of it")


def _mark_present(db: Connection, node: str) -> None:
    nodes.set_presence(db, node, "here")
    events.record(db, SYSTEM, f"node {node} is back", node=node)
    silent = nodes.silent(db)
    for replica in replicas.on_node(db, node):
        if not replica.answers and silent.isdisjoint(replica.nodes):
            replicas.set_answers(db, replica.id, True)
