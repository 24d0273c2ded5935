"""Where gateways hand in their request logs."""

import asyncio

import grpc
import msgspec

from llmgw.control.cluster import Cluster
from llmgw.control.usage.request_log import LogKeeper
from llmgw.proto import log_batch
from llmgw.security.identity import Role
from llmgw.server.agent_api.guard import Context, Guard, abort_on_error
from llmgw.server.state import sqlite_file
from llmgw.store.database import REQUEST_LOG_FILE

TIDY_EVERY = 10.0
AT_ONCE = 2
"""The other batches wait undecoded, until their gateways give up and spool them."""


class LogIntake:
    """Stores the batches that gateways send, and looks after the log."""

    def __init__(self, cluster: Cluster, guard: Guard) -> None:
        self._guard = guard
        self._keeper = LogKeeper(cluster.store, cluster.config.request_log)
        self._left_by_sqlite = sqlite_file(cluster.config).with_name(REQUEST_LOG_FILE)
        self._turns = asyncio.Semaphore(AT_ONCE)

    async def take(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.GATEWAY)
        async with self._turns, abort_on_error(context):
            try:
                batch = log_batch.checked(body)
            except (ValueError, msgspec.DecodeError) as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])
            await self._keeper.take(batch)
        return b""

    async def tidy(self) -> None:
        await self._keeper.tidy()
        await self._keeper.take_over(self._left_by_sqlite)
