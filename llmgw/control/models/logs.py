"""Engines' logs: from the runner while there is one, and from the store once a replica has failed."""

import asyncio
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.clients.runners import RunnerClient
from llmgw.control.cluster import Cluster
from llmgw.control.models.model_status import replica_view
from llmgw.control.models.routes import find_backend
from llmgw.proto.agent_api import LONGEST_LOG
from llmgw.proto.routes import ReplicaBackend
from llmgw.proto.views import LogsRequest, ReplicaLog
from llmgw.store import models, replica_logs, replicas
from llmgw.store.replicas import Replica
from llmgw.util.errors import NotFound, Refused, Unavailable, did_you_mean


class _Source(NamedTuple):
    """Where a replica's log is to be had."""

    replica: str
    runner: ReplicaBackend | None = None
    stored: str = ""
    """For when there is no runner to ask."""
    failed: bool = False


def _kept(db: Connection, replica: str) -> str:
    logs = replica_logs.get(db, replica)
    if len(logs) == 1:
        return next(iter(logs.values()))
    return "".join(f"==> {node} <==\n{text.rstrip()}\n" for node, text in logs.items())


def _source(db: Connection, replica: Replica, offset: int | None) -> _Source:
    failed, runner = replica.phase == "failed", find_backend(db, replica)
    if offset is not None:
        # A follower who is still at 0 was given the stored log, and must not get it again from the runner.
        return _Source(replica.id, None if failed and not offset else runner)
    if kept := _kept(db, replica.id):
        return _Source(replica.id, stored=kept)
    return _Source(replica.id, runner, replica_view(replica).log_tail or replica.detail, failed)


def _sources(db: Connection, request: LogsRequest) -> list[_Source]:
    target = request.target
    found = [replica] if (replica := replicas.get(db, target)) else replicas.of_model(db, target)
    model = models.get(db, target)
    if model and model.spec.endpoints and not found:
        raise Refused(f"{target} is served by `endpoints` that llmgw does not run, so it has no logs here")
    if not found and (model is None or model.deleted):
        if replica_logs.model_of(db, target):
            return [_Source(target, stored="" if target in request.offsets else _kept(db, target))]
        known = [each.name for each in models.every(db)] + [each.id for each in replicas.every(db)]
        near = did_you_mean(target, known)
        raise NotFound(f"there is no model or replica {target!r}{near}; `llmgw ctl replicas` lists them")
    return [_source(db, replica, request.offsets.get(replica.id)) for replica in found]


async def _whole_log(runners: RunnerClient, runner: ReplicaBackend) -> ReplicaLog:
    """For the moment between a replica's failure and its node's handing over the log."""
    text, offset = "", 0
    while len(text) < LONGEST_LOG and (chunk := await runners.log(runner, offset)).text:
        text, offset = text + chunk.text, chunk.offset
    return ReplicaLog(replica=runner.id, text=text, offset=offset)


async def _read(runners: RunnerClient, source: _Source, offset: int | None) -> ReplicaLog:
    stored = ReplicaLog(replica=source.replica, text=source.stored, offset=offset or 0)
    if source.runner is None:
        return stored
    try:
        if source.failed:
            return await _whole_log(runners, source.runner)
        chunk = await runners.log(source.runner, offset)
    except Unavailable as error:
        if source.failed:
            return stored
        return ReplicaLog(replica=source.replica, text="", offset=offset or 0, error=str(error))
    return ReplicaLog(replica=source.replica, text=chunk.text, offset=chunk.offset)


async def read(cluster: Cluster, request: LogsRequest) -> list[ReplicaLog]:
    sources = await cluster.store.read(_sources, request)
    async with RunnerClient(cluster.credentials) as runners:
        reads = (_read(runners, source, request.offsets.get(source.replica)) for source in sources)
        return list(await asyncio.gather(*reads))
