"""The agent API's own methods: reports, routes, logs, Slurm's setup, engines' variables and renewals."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

import grpc
from sqlalchemy import Connection

from llmgw.control.cluster import Cluster
from llmgw.control.health import repairs
from llmgw.control.maintenance import permits
from llmgw.control.slurm import munge_key
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.agent_api import IN_PIECES, NOT_IN_SLURM, Certificates, FailedLog
from llmgw.proto.reports import NodeReport
from llmgw.proto.routes import TablePiece
from llmgw.proto.turns import PermitRequest, ScriptOutput
from llmgw.security.identity import Role
from llmgw.security.keys import UNDATED, Holder
from llmgw.security.tokens import kept_secret
from llmgw.server.agent_api.guard import Context, Guard, abort_if_invalid, abort_on_error, caller
from llmgw.server.agent_api.intake import Intake
from llmgw.server.agent_api.publisher import Publisher
from llmgw.store import certificates, models, replicas, restores
from llmgw.util.errors import Refused

SHORTEST_GAP = 0.02
"""Between one node's reports. It bounds the writes that a faulty node can cause."""
_REVOKED = TablePiece(revoked=True).model_dump_json().encode()


def _env_of(db: Connection, id: bytes, node: str) -> dict[str, str] | None:
    for replica in replicas.on_node(db, node):
        if replica.id.encode() == id and replica.version != replicas.STRAY:
            return models.version(db, replica.model, replica.version).spec.env
    return None


class AgentService:
    """Answers the calls of nodes and gateways that concern reports, routes, logs and certificates."""

    def __init__(self, cluster: Cluster, guard: Guard, intake: Intake, publisher: Publisher) -> None:
        self._cluster = cluster
        self._guard = guard
        self._secret = kept_secret(cluster.config.cluster_secret)
        self._intake = intake
        self._publisher = publisher

    async def report(self, reports: AsyncIterator[bytes], context: Context) -> AsyncIterator[bytes]:
        holder = await self._guard.admit(context, Role.NODE)
        async with abort_on_error(context):
            stream = await self._intake.open_stream(holder)
        await context.send_initial_metadata(())
        sent, first, taken_at = None, True, 0.0
        async for body in reports:
            if (early := taken_at + SHORTEST_GAP - time.monotonic()) > 0:
                await asyncio.sleep(early)
            await self._guard.admit_again(holder, context, Role.NODE)
            async with abort_if_invalid(context), abort_on_error(context):
                await self._intake.take(
                    holder, NodeReport.model_validate_json(body), first=first, stream=stream
                )
                # The guard may not know yet that this report is held.
                held = await self._cluster.store.read(restores.held) if first else self._guard.held
            node = holder.identity.name
            # By the desired state of a restored store, a node would delete the weights of newer models.
            desired = None if held.covers(node) else self._publisher.desired_state(node)
            if desired is None or desired is sent or desired == sent:
                yield b""
            else:
                yield desired.model_dump_json().encode()
            sent, first, taken_at = desired, False, time.monotonic()

    async def routes(self, request: bytes, context: Context) -> AsyncIterator[bytes]:
        in_pieces = request == IN_PIECES
        holder = caller(context)
        messages = self._publisher.follow() if in_pieces else self._publisher.follow_whole()
        async with aclosing(messages):
            message = None
            while True:
                if self._guard.is_revoked(holder) and holder.identity.role == Role.GATEWAY:
                    # To release 0.1.0 this reads as an empty table, which also ends its serving.
                    yield _REVOKED
                await self._guard.admit_again(holder, context, Role.GATEWAY)
                if message is not None:
                    yield message
                async with abort_on_error(context):
                    message = await anext(messages)

    async def revision(self, _: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.GATEWAY)
        async with abort_on_error(context):
            return b"%d" % await self._publisher.stored_revision()

    async def slurm(self, _: bytes, context: Context) -> bytes:
        node = (await self._guard.admit(context, Role.NODE)).identity.name
        if self._guard.held.covers(node):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "a restore waits to be confirmed")
        async with abort_on_error(context):
            setup = await self._cluster.store.read(lambda db: ClusterSnapshot.read(db).desired_setup(node))
        if setup is None:
            return NOT_IN_SLURM
        return munge_key.add_to(setup, self._secret).model_dump_json().encode()

    async def keep_log(self, body: bytes, context: Context) -> bytes:
        node = (await self._guard.admit(context, Role.NODE)).identity.name
        async with abort_if_invalid(context), abort_on_error(context):
            await self._intake.take_log(node, FailedLog.model_validate_json(body))
        return b""

    async def permit(self, body: bytes, context: Context) -> bytes:
        node = (await self._guard.admit(context, Role.NODE)).identity.name
        async with abort_if_invalid(context), abort_on_error(context):
            request = PermitRequest.model_validate_json(body)
            # In a transaction of its own, which the permit's refusal does not undo.
            await self._cluster.store.write(repairs.reconsider, self._cluster.config, node, request.order)
            permit = await self._cluster.store.write(permits.permit, node, request)
        return permit.model_dump_json().encode()

    async def keep_output(self, body: bytes, context: Context) -> bytes:
        node = (await self._guard.admit(context, Role.NODE)).identity.name
        async with abort_if_invalid(context), abort_on_error(context):
            await self._cluster.store.write(permits.keep_output, node, ScriptOutput.model_validate_json(body))
        return b""

    async def env(self, replica: bytes, context: Context) -> bytes:
        node = (await self._guard.admit(context, Role.NODE)).identity.name
        async with abort_on_error(context):
            env = await self._cluster.store.read(_env_of, replica, node)
        if env is None:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"no such replica is placed on {node}")
        return json.dumps(env).encode()

    async def renew(self, body: bytes, context: Context) -> bytes:
        holder = await self._guard.admit(context, Role.RENEWAL)
        async with abort_on_error(context, grpc.StatusCode.PERMISSION_DENIED):
            issued = await self._cluster.store.write(self._renew, holder, body != UNDATED)
        return issued.model_dump_json().encode()

    def _renew(self, db: Connection, holder: Holder, dated: bool) -> Certificates:
        # The role comes from the store, since a renewal certificate does not carry it.
        identity = certificates.owner(db, holder.fingerprint)
        if identity is None:
            raise Refused("the cluster does not know this key, or has revoked it")
        return self._cluster.certify(db, identity, holder.key, dated=dated)
