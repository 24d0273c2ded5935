"""Sends the request log to a server. It has a connection and a spool of its own, so it never holds up usage."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import grpc

from llmgw.clients.channel import dial
from llmgw.gateway.reports import ANSWER_WITHIN, EVERY, LAST_WITHIN
from llmgw.gateway.request_log import RequestLog
from llmgw.gateway.spool import BaseSpool
from llmgw.proto import agent_api, log_batch
from llmgw.proto.log_batch import Gap, GapCause, LogBatch, arrival_of
from llmgw.security.credentials import Credentials

log = logging.getLogger(__name__)


class LogSpool(BaseSpool[LogBatch]):
    """Keeps the entries that no server took, and counts those for which it has no room."""

    FILE = "requests.db"
    WHAT = "request log"
    MOST_IN_MEMORY = 60

    def __init__(self, folder: Path, worker: int = 0, workers: int = 1, most: int = 128 * 2**20) -> None:
        super().__init__(folder, worker, workers, most)
        self._gaps: dict[GapCause, Gap] = {}

    def _encode(self, batch: LogBatch) -> bytes:
        return log_batch.encode(batch)

    def _decode(self, body: bytes) -> LogBatch:
        return log_batch.decode(body)

    def _dropped(self, batch: LogBatch) -> None:
        gaps = list(batch.gaps)
        if times := [arrival_of(entry.id) for entry in batch.entries]:
            gaps.append(Gap("backlog", min(times), max(times), len(times)))
        for gap in gaps:
            if other := self._gaps.get(gap.cause):
                since, until = min(gap.since, other.since), max(gap.until, other.until)
                self._gaps[gap.cause] = Gap(gap.cause, since, until, gap.requests + other.requests)
            else:
                self._gaps[gap.cause] = gap

    def keep(self, batches: Sequence[LogBatch]) -> None:
        for batch in batches:
            self.add(batch)

    def gaps(self) -> list[LogBatch]:
        """Tells of all that was pushed out since the last call."""
        gaps, self._gaps = list(self._gaps.values()), {}
        return [LogBatch([], gaps)] if gaps else []

    def close(self) -> None:
        self.keep(self.gaps())
        super().close()


class LogSender:
    """Sends a worker's new entries about once a second, and then some of those that wait in its spool."""

    def __init__(
        self, source: RequestLog, spool: LogSpool, servers: Sequence[str], credentials: Credentials
    ) -> None:
        self._source = source
        self._spool = spool
        self._servers = servers
        self._credentials = credentials
        self._channel: grpc.aio.Channel | None = None
        self._server = 0
        self._failing = False
        self._unsent: deque[LogBatch] = deque()
        self._spooling: asyncio.Task[None] | None = None

    async def keep_sending(self) -> None:
        """Runs for ever."""
        while True:
            await asyncio.sleep(EVERY)
            await self._send_all(ANSWER_WITHIN)

    async def finish(self) -> None:
        """Call it once `keep_sending` is cancelled. What no server takes now waits on the disk."""
        if self._spooling:
            await self._spooling
        await self._send_all(LAST_WITHIN)
        await self._hang_up()
        await asyncio.to_thread(self._spool.close)

    async def _send_all(self, within: float) -> None:
        """It ends in time however slow the server is, which bounds the entries that gather meanwhile."""
        self._unsent += self._source.batches() + self._spool.gaps()
        try:
            async with asyncio.timeout(within):
                while self._unsent:
                    await self._send(self._unsent[0])
                    self._unsent.popleft()
                await self._send_spooled(until=time.monotonic() + EVERY)
            self._failing = False
        except grpc.aio.AioRpcError as error:
            await self._give_up(error.details() or error.code().name)
        except OSError as error:
            await self._give_up(str(error) or "it is too slow")

    async def _send_spooled(self, until: float) -> None:
        while time.monotonic() < until:
            pending = await asyncio.to_thread(self._spool.oldest)
            if batches := pending.batches:
                entries = [entry for batch in batches for entry in batch.entries]
                await self._send(LogBatch(entries, [gap for batch in batches for gap in batch.gaps]))
            await asyncio.to_thread(self._spool.remove, pending)
            self._source.has_backlog = pending.more
            if not pending.more:
                return

    async def _send(self, batch: LogBatch) -> None:
        self._channel = self._channel or dial(self._servers[self._server], self._credentials)
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            agent_api.REQUEST_LOG
        )
        try:
            await call(log_batch.encode(batch))
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            # Sent again for ever, it would hold up all that follow.
            log.error(
                "dropping %d log entries that the server refuses: %s", len(batch.entries), error.details()
            )

    async def _give_up(self, cause: str) -> None:
        if not self._failing:
            log.warning(
                "cannot send the request log to %s (%s); keeping it", self._servers[self._server], cause
            )
        self._failing = self._source.has_backlog = True
        self._server = (self._server + 1) % len(self._servers)
        batches, self._unsent = [*self._unsent, *self._source.batches()], deque()
        # Shielded, since a stop must not lose them.
        self._spooling = asyncio.create_task(asyncio.to_thread(self._spool.keep, batches))
        await asyncio.shield(self._spooling)
        await self._hang_up()

    async def _hang_up(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close()
