"""Where tables come from: the agent API, and the disk while no server answers."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

import grpc
from pydantic import ValidationError

from llmgw.clients.channel import dial
from llmgw.clients.renewal import link_failed
from llmgw.gateway.table import Table, Update
from llmgw.gateway.table_file import TableFile
from llmgw.proto import agent_api
from llmgw.proto.routes import TablePiece
from llmgw.proto.table_text import TableText
from llmgw.security.credentials import Credentials
from llmgw.util.tasks import pause

log = logging.getLogger(__name__)

TABLE_FILE = "routes.json"
ANSWER_WITHIN = 10.0
FIRST_RETRY, LONGEST_RETRY = 0.2, 1.0
LEAST_APART = 0.025
"""Between two questions to a server, however many unknown keys arrive."""


class Feed:
    """Keeps the table current from a server's stream, and keeps a copy on the disk for the next start."""

    def __init__(
        self, table: Table, servers: list[str], credentials: Credentials, folder: Path, *, saves: bool = True
    ) -> None:
        """Only one of a gateway's workers `saves` the table."""
        self._table = table
        self._servers = servers
        self._credentials = credentials
        self._file = TableFile(folder / TABLE_FILE)
        self._saves = saves
        self._arrived = asyncio.Event()
        self._heard = asyncio.Event()
        self._has_confirmed_table = False
        self._failures = 0

    def _apply(self, update: Update) -> None:
        self._table.apply(update)
        if head := update.head:
            self._has_confirmed_table = not head.provisional
            # In place, because the reports and the renewal go through the same list.
            self._servers += [server for server in head.servers if server not in self._servers]

    def _keep(self, lines: list[bytes], *, whole: bool, revokes: bool) -> None:
        if self._saves:
            self._file.add(lines, whole=whole, revokes=revokes)
            self._arrived.set()

    def load(self) -> None:
        updates, update = [], Update()
        try:
            for line in self._file.read():
                update.add(piece := TablePiece.model_validate_json(line), line)
                if piece.last:
                    updates.append(update)
                    update = Update()
        except FileNotFoundError:
            return
        except (OSError, ValidationError):
            # All of it, since the damaged line may be a revocation.
            updates = []
        if not updates or updates[0].head is None:
            log.warning("cannot read %s; waiting for a server's table", self._file.path)
            return
        for update in updates:
            self._apply(update)
            self._keep(update.lines, whole=update.head is not None, revokes=False)

    async def follow(self) -> None:
        """Runs for ever."""
        while True:
            misses = self._table.misses
            for number, server in enumerate(self._servers, 1):
                cause = await self._follow_one(server)
                self._table.feed_trouble = f"it gets no routes from {server} ({cause[:200]})"
                if self._failures % 300 == 0:
                    log.warning("no routes from %s (%s); trying again", server, cause)
                self._failures += 1
                link_failed.set()
                if number == len(self._servers):
                    self._table.confirm(misses)
                await self._wait_to_retry()

    async def _wait_to_retry(self) -> None:
        """An unknown key cuts it short, since a server that has just come back may have made that key."""
        await asyncio.sleep(FIRST_RETRY)
        # Quick for the first seconds, in which a server that restarts is most likely to be back.
        if self._failures > 50 and not self._table.has_unconfirmed_misses:
            self._table.missed.clear()
            await pause(self._table.missed, LONGEST_RETRY - FIRST_RETRY)

    async def _confirm_misses(self, channel: grpc.aio.Channel) -> None:
        """Runs for ever. One question serves all the lookups that missed before it, so a flood costs little."""
        table, misses = self._table, 0
        ask: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(agent_api.REVISION)
        while True:
            while table.misses == misses:
                table.missed.clear()
                await table.missed.wait()
            misses = table.misses
            # A server that cannot say, such as one of an earlier release, leaves the lookups to time out.
            with suppress(grpc.aio.AioRpcError, grpc.aio.UsageError, TimeoutError):
                async with asyncio.timeout(ANSWER_WITHIN):
                    stored = int(await ask(b""))
                    while table.revision < stored:
                        self._heard.clear()
                        await self._heard.wait()
                table.confirm(misses)
            await asyncio.sleep(LEAST_APART)

    async def _follow_one(self, server: str) -> str:
        confirming, table = None, self._table
        try:
            async with dial(server, self._credentials) as channel, asyncio.timeout(ANSWER_WITHIN) as silence:
                routes: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(
                    agent_api.ROUTES
                )
                update, older = Update(), False
                async for line in routes(agent_api.IN_PIECES):
                    piece = TablePiece.model_validate_json(line)
                    if piece.revoked:
                        self._revoke()
                        return "this gateway's certificate is revoked"
                    deadline = asyncio.get_running_loop().time() + ANSWER_WITHIN
                    silence.reschedule(deadline if piece.heartbeats else None)
                    if piece.first:
                        update, older = Update(), piece.provisional and self._has_confirmed_table
                    update.add(piece, line)
                    if not piece.last:
                        continue
                    self._take(self._only_revocations(update) if older else update)
                    update = Update()
                    table.current_at = time.monotonic() if piece.heartbeats else None
                    table.revision = piece.revision
                    self._heard.set()
                    confirming = confirming or asyncio.create_task(self._confirm_misses(channel))
                    if self._failures:
                        log.info("following the routes of %s", server)
                        self._failures = 0
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        except ValidationError:
            # Not the error's own text, which quotes the table and so the endpoints' keys.
            return "its table is not one that this release can read"
        except OSError as error:
            return str(error) or "it sent no table"
        finally:
            table.current_at = table.current_at or time.monotonic()
            if confirming:
                confirming.cancel()
        return "it ended the stream"

    def _take(self, update: Update) -> None:
        if not update.empty:
            whole = update.head is not None
            revokes = bool(update.removed_keys) or (
                whole and not self._table.keys.keys() <= update.keys.keys()
            )
            self._apply(update)
            self._keep(update.lines, whole=whole, revokes=revokes)

    def _only_revocations(self, update: Update) -> Update:
        """A restored store that waits to be confirmed is older than the table in force, but for these."""
        removed = [digest for digest in update.removed_keys if digest in self._table.keys]
        return Update(removed_keys=removed, lines=list(TableText(keys=dict.fromkeys(removed)).pieces()))

    def _revoke(self) -> None:
        if not self._table.revoked:
            log.error("this gateway's certificate is revoked, so it refuses every request")
            self._table.revoke()
            self._has_confirmed_table = False
            self._keep([], whole=True, revokes=True)

    async def keep_saved(self) -> None:
        """Runs for ever. In a thread, since an fsync on a busy disk would stall every stream."""
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while not await asyncio.to_thread(self.save):
                await asyncio.sleep(1)

    def save(self) -> bool:
        return self._file.save()
