"""Keeps the ledger in step with a server and with the disk, apart from any request."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence

import grpc
from pydantic import ValidationError

from llmgw.clients.channel import dial
from llmgw.gateway.ledger import Balance, Ledger
from llmgw.gateway.ledger_file import LedgerFile, Saved
from llmgw.proto import agent_api
from llmgw.proto.budgets import COUNTS_AT_ONCE, ClusterCounts, GatewayCounts, OwnCount
from llmgw.proto.traffic import MOST
from llmgw.security.credentials import Credentials
from llmgw.util.tasks import first_of, pause

log = logging.getLogger(__name__)

EVERY = 1.0
TELLS_APART, SAVES_APART = 0.1, 0.02
"""At least, when a budget is running out."""
STILL_HERE_EVERY = 300.0
ANSWER_WITHIN = 5.0


class LedgerSync:
    """Tells a server this gateway's counts, follows the other gateways', and saves both."""

    def __init__(
        self,
        ledger: Ledger,
        file: LedgerFile,
        servers: Sequence[str],
        credentials: Credentials,
        *,
        first: bool,
    ) -> None:
        """The `first` worker saves what the server says."""
        self._ledger = ledger
        self._file = file
        self._servers = servers
        self._credentials = credentials
        self._first = first
        self._saved_gateways = 0
        self._failures = 0
        self._saving: asyncio.Task[None] | None = None

    def load(self) -> None:
        self._saved_gateways, rows = self._file.read()
        self._ledger.load(self._saved_gateways, rows)

    async def follow(self) -> None:
        """Runs for ever."""
        while True:
            for server in self._servers:
                cause = await self._follow_one(server)
                self._failures += 1
                if self._failures >= len(self._servers):
                    self._ledger.connected = False
                # The feed of routes has already spoken of a server that is away for a moment.
                if self._failures % 300 == 30:
                    log.warning(
                        "no budgets' counts from %s (%s); spending only this gateway's share", server, cause
                    )
            await asyncio.sleep(EVERY)

    async def _follow_one(self, server: str) -> str:
        try:
            async with dial(server, self._credentials) as channel:
                await first_of(self._listen(channel), self._keep_telling(channel))
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        except (OSError, ValidationError) as error:
            return str(error)
        return "it ended the stream"

    async def _listen(self, channel: grpc.aio.Channel) -> None:
        ledger, named = self._ledger, set[Balance]()
        follow: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(agent_api.SPENDING)
        async for message in follow(self._message([])):
            piece = ClusterCounts.model_validate_json(message)
            named.update(map(ledger.hear, piece.counts))
            if piece.completes:
                ledger.settle(named)
                ledger.connected, self._failures, named = True, 0, set()
                ledger.save_soon.set()
            if piece.completes or ledger.gateways:
                ledger.gateways = piece.gateways

    def _message(self, counts: list[OwnCount]) -> bytes:
        return GatewayCounts(source=self._file.source, counts=counts).model_dump_json().encode()

    async def _keep_telling(self, channel: grpc.aio.Channel) -> None:
        ledger, told_at = self._ledger, time.monotonic()
        await channel.channel_ready()
        while True:
            if ledger.untold or time.monotonic() > told_at + STILL_HERE_EVERY:
                balances, ledger.untold = ledger.untold, set()
                try:
                    await self._tell(channel, balances)
                except BaseException:
                    ledger.untold |= balances
                    raise
                told_at = time.monotonic()
                await asyncio.sleep(TELLS_APART)
            await pause(ledger.tell_soon, EVERY)

    async def _tell(self, channel: grpc.aio.Channel, balances: Collection[Balance]) -> None:
        tell: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(agent_api.SPENT)
        counts = []
        for balance in balances:
            own, held = self._ledger.counts(balance)
            counts.append(OwnCount(balance.period, balance.payer, min(own, MOST), min(held, MOST)))
            if held:
                # A server forgets what is held unless it hears it again.
                self._ledger.untold.add(balance)
        for start in range(0, len(counts) or 1, COUNTS_AT_ONCE):
            await tell(self._message(counts[start : start + COUNTS_AT_ONCE]), timeout=ANSWER_WITHIN)

    async def keep_saved(self) -> None:
        """Runs for ever, apart from the rest, so that a server that hangs keeps nothing off the disk."""
        while True:
            await pause(self._ledger.save_soon, EVERY)
            if self._ledger.unsaved or self._unsaved_gateways:
                # Shielded, since a stop must not lose what this has taken from `unsaved`.
                self._saving = asyncio.create_task(self._save())
                await asyncio.shield(self._saving)
                await asyncio.sleep(SAVES_APART)

    async def finish(self) -> None:
        """Call it once the other two are cancelled. A server gets the last tokens with the last usage."""
        if self._saving:
            await self._saving
        await self._save()
        await asyncio.to_thread(self._file.close)

    @property
    def _unsaved_gateways(self) -> int | None:
        gateways = self._ledger.gateways
        return gateways if self._first and gateways != self._saved_gateways else None

    async def _save(self) -> None:
        ledger, gateways = self._ledger, self._unsaved_gateways
        balances, ledger.unsaved = ledger.unsaved, set()
        if await asyncio.to_thread(self._file.save, self._rows(balances), gateways):
            self._saved_gateways = gateways or self._saved_gateways
        else:
            ledger.unsaved |= balances

    def _rows(self, balances: Collection[Balance]) -> list[Saved]:
        rows = []
        for each in balances:
            each.saved = self._ledger.counts(each)[0]
            rows.append(
                Saved(each.period, each.payer, each.saved, each.stored, each.others, each.others_held)
            )
        return rows
