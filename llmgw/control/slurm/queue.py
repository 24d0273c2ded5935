"""Slurm's queue as the rest of the server sees it: current or with an error, and with llmgw's node ids."""

import time
from collections.abc import Callable

from sqlalchemy import Connection

from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.reports import NodeReport
from llmgw.proto.slurm_queue import Queue, Waiting
from llmgw.store import slurm, slurm_queue

SILENT_AFTER = 15.0
"""Seconds. A node's presence says less: a server that has just started gives every node time to report."""
FOREIGN = "slurm:"
"""Starts the name of each node that is not llmgw's, which could otherwise be some node's id."""


def follow_report(db: Connection, node: str, report: NodeReport, *, first: bool) -> None:
    if report.slurm_queue is not None and (slurm.member(db, node) or slurm.report(db, node)):
        slurm_queue.save(db, node, report.slurm_queue)
    elif first:
        slurm_queue.forget(db, node)
    if report.slurm_requeues is not None:
        slurm_queue.note_requeues(db, node, report.slurm_requeues)


def requeues(db: Connection) -> int:
    """How many jobs take-backs have requeued. It only rises."""
    return slurm_queue.requeues(db)


def read(db: Connection, cluster: ClusterSnapshot | None = None) -> Queue:
    """A caller that has a snapshot already saves reading another."""
    cluster = cluster or ClusterSnapshot.read(db, with_users=False)
    if cluster.settings.controller is None:
        return Queue(error="Slurm is not enabled")
    if (reader := cluster.queue_reader) is None:
        return Queue(error="none of Slurm's machines both reports and has a release that can read the queue")
    if time.time() - cluster.nodes[reader].seen_at > SILENT_AFTER:
        return Queue(error=f"{reader}, which reads the queue, is silent")
    if (queue := slurm_queue.get(db, reader)) is None:
        return Queue(error=f"{reader} has yet to read the queue")
    if queue.error:
        return Queue(error=f"{reader} cannot read the queue: {queue.error}"[:2000])
    return _with_ids(queue, {cluster.settings.names.get(id, id): id for id in cluster.members})


def _with_ids(queue: Queue, ids: dict[str, str]) -> Queue:
    def id_of(name: str) -> str:
        return ids.get(name, FOREIGN + name)

    # Just after a node has joined or left, the reader may still take it for what it was.
    nodes = {id_of(name): node for name, node in queue.nodes.items() if node.foreign != (name in ids)}
    running = [job.model_copy(update={"nodes": list(map(id_of, job.nodes))}) for job in queue.running]
    waiting = [_renamed(job, id_of) for job in queue.waiting]
    return queue.model_copy(update={"nodes": nodes, "running": running, "waiting": waiting})


def _renamed(job: Waiting, id_of: Callable[[str], str]) -> Waiting:
    return job.model_copy(
        update={
            "required": list(map(id_of, job.required)),
            "excluded": list(map(id_of, job.excluded)),
            "parts": [_renamed(part, id_of) for part in job.parts],
        }
    )
