"""Takes the nodes back after a restore, once an operator has confirmed it."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import timedelta

from sqlalchemy import Connection
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from llmgw.control.cluster import Cluster
from llmgw.control.restore import found, waiting
from llmgw.control.restore.differences import differences
from llmgw.proto.calls import CONTROL_QUEUE
from llmgw.proto.restore import LOOK, OWNER
from llmgw.security.identity import Identity, Role
from llmgw.server.agent_api.intake import Intake
from llmgw.store import certificates, claims, events, operations, restores, routes, wakeups
from llmgw.store.operations import SYSTEM
from llmgw.store.restores import HeldReport
from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

EVERY = 1.0
_TIMEOUT = timedelta(seconds=10)


async def keep_rejoining(cluster: Cluster, temporal: Callable[[], Client | None]) -> None:
    store, complaint = cluster.store, ""
    while True:
        try:
            if (restore := await store.read(restores.get)) is None:
                # A restore needs an empty store, so none can come while this server runs.
                await asyncio.Event().wait()
            elif restore.cleared:
                if await store.read(_due) is not None:
                    await store.write(take_back, cluster)
            elif restore.confirmed and (client := temporal()):
                # Not sooner: this may be a rehearsal, on the Temporal of a cluster that still runs.
                await _end_workflows(client, await store.read(operations.running))
                await store.write(_note_cleared)
            complaint = ""
        except (RPCError, Unavailable) as error:
            if complaint != str(error):
                log.warning("the restore is held up: %s", complaint := str(error))
        await asyncio.sleep(EVERY)


async def _end_workflows(client: Client, wanted: list[operations.Operation]) -> None:
    """A Temporal that outlived the store is ahead of it, and may have queued a stop for any node."""
    listing = client.list_workflows("ExecutionStatus = 'Running'", rpc_timeout=_TIMEOUT)
    listed = {each.id async for each in listing if each.task_queue == CONTROL_QUEUE}
    for id in listed | {operation.id for operation in wanted}:
        try:
            handle = client.get_workflow_handle(id)
            await handle.terminate(reason="the store was restored from a backup", rpc_timeout=_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise


def _note_cleared(db: Connection) -> None:
    restores.change(db, cleared=True)
    wakeups.anything_may_have_changed(db)


def _due(db: Connection) -> list[HeldReport] | None:
    """The nodes to take back now. None while there is nothing to do, which for the pause differs from none."""
    restore, held = restores.get(db), restores.held_reports(db)
    assert restore is not None
    # Even if every node agrees: no node knows of every key, token and account that was revoked since.
    if restore.unconfirmed:
        return None
    differing = {each.node for each in differences(db, held)}
    ready = [each for each in held if each.report and (each.confirmed or each.node not in differing)]
    return ready if ready or restore.paused else None


def take_back(db: Connection, cluster: Cluster) -> None:
    """In one transaction, so that no plan and no gateway's table is made from half of the reports."""
    if (due := _due(db)) is None:
        return
    intake, revoked = Intake(cluster), certificates.revoked(db)
    found.adopt(db, admitted := [each for each in due if each.key not in revoked])
    found.stop_the_rest(db, admitted)
    for each in due:
        restores.forget_node(db, each.node)
        claims.lift(db, each.node, OWNER)
        if each.report and each.key and each.key not in revoked:
            intake.apply(db, Identity(Role.NODE, each.node), each.key, each.report, first=True)
            found.route_ready(db, each.node)
    if restores.held(db).everything:
        restores.change(db, paused=False)
        events.record(db, SYSTEM, "the restore is complete, and operations run again")
        reason, now = f"not yet compared with the backup; see {LOOK}", time.time()
        for id in waiting.unheard(db, restores.held_reports(db)):
            claim = claims.Claim(
                node=id, owner=OWNER, effect="cordon", reason=reason, author=SYSTEM, since=now
            )
            claims.put(db, claim)
    operations.replan(db)
    routes.changed(db)
