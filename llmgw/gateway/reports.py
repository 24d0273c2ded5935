"""Tells a server what was used and what is wanted."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

import grpc

from llmgw.clients.channel import dial
from llmgw.gateway.admission import Admission
from llmgw.gateway.endpoints import endpoints_down
from llmgw.gateway.spool import Spool
from llmgw.proto import agent_api
from llmgw.proto.traffic import TableStatus, TrafficReport
from llmgw.security.credentials import Credentials

log = logging.getLogger(__name__)

EVERY = 1.0
LEAST_APART = 0.05
ANSWER_WITHIN = 5.0
LAST_WITHIN = 2.0


class Reporter:
    """Sends a worker's usage and demand to a server, by way of the spool."""

    def __init__(
        self, admission: Admission, spool: Spool, servers: Sequence[str], credentials: Credentials
    ) -> None:
        self._admission = admission
        self._spool = spool
        self._servers = servers
        self._credentials = credentials
        self._failures = 0
        self._server = 0
        self._stopped = False
        self._spooling: asyncio.Task[None] | None = None

    async def keep_spooling(self) -> None:
        """Runs for ever, apart from the sending, so that a server that hangs keeps nothing off the disk."""
        while True:
            await asyncio.sleep(EVERY)
            await self._spool_batch()
            # Also with nothing to tell: to the server, silence means that the load is unknown.
            self._admission.urgent.set()

    async def _spool_batch(self) -> None:
        if self._spooling:
            await asyncio.shield(self._spooling)
        if batch := self._admission.meter.batch():
            # Shielded, since a stop must neither lose this batch nor let the last one overtake it.
            self._spooling = asyncio.create_task(asyncio.to_thread(self._spool.add, batch))
            await asyncio.shield(self._spooling)

    async def keep_sending(self) -> None:
        """Runs for ever."""
        while True:
            await self._send_to_next(until_empty=False)
            if self._failures % len(self._servers) == 0:
                await asyncio.sleep(EVERY)

    async def finish(self) -> None:
        """Call it once the other two are cancelled. What no server takes now waits on the disk."""
        self._stopped = True
        await self._spool_batch()
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WITHIN):
                for _ in self._servers:
                    if await self._send_to_next(until_empty=True):
                        break
        await asyncio.to_thread(self._spool.close)

    async def _send_to_next(self, *, until_empty: bool) -> bool:
        server, urgent = self._servers[self._server], self._admission.urgent
        try:
            async with dial(server, self._credentials) as channel:
                call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(agent_api.TRAFFIC)
                while True:
                    urgent.clear()
                    more = await self._send(call)
                    if self._failures:
                        log.info("reporting usage to %s", server)
                        self._failures = 0
                    if until_empty and not more:
                        return True
                    await asyncio.sleep(LEAST_APART)
                    if not more:
                        await urgent.wait()
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
        except OSError as error:
            cause = str(error)
        if self._failures % 300 == 0:
            log.warning("cannot report usage to %s (%s); keeping it", server, cause)
        self._failures += 1
        self._server = (self._server + 1) % len(self._servers)
        return False

    def _table_status(self) -> TableStatus:
        table = self._admission.table
        trouble = table.feed_trouble[:500] if table.out_of_date_for else None
        return TableStatus(trouble=trouble, stopped=self._stopped, revision=table.revision)

    async def _send(self, call: "grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]") -> bool:
        pending = await asyncio.to_thread(self._spool.oldest)
        admission, batches = self._admission, pending.batches
        report = TrafficReport(
            sender=admission.meter.sender,
            batches=batches,
            demand=admission.demand(),
            table=self._table_status(),
            endpoints_down=endpoints_down(admission.table),
        )
        try:
            await call(report.model_dump_json().encode(), timeout=ANSWER_WITHIN)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.INVALID_ARGUMENT or not batches:
                raise
            # Sent again for ever, they would hold up all that follow.
            log.error("dropping %d s of usage that the server refuses: %s", len(batches), error.details())
        await asyncio.to_thread(self._spool.remove, pending)
        return pending.more
