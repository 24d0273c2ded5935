"""Hands out cached files: to a node those meant for it, wherever they are, and to a server whatever is here."""

import asyncio
import errno
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from io import RawIOBase

import grpc

from llmgw.artifacts import weights
from llmgw.artifacts.pieces import PieceDigests
from llmgw.artifacts.transfer import WrongDigest
from llmgw.control.cache import repair as cache_repair
from llmgw.control.cluster import Cluster
from llmgw.proto.agent_api import FetchRequest, NoteRequest, PrepareRequest
from llmgw.proto.peers import PIECE
from llmgw.security.identity import Role
from llmgw.server.agent_api.give_back import GiveBack
from llmgw.server.agent_api.guard import Context, Guard, parsed
from llmgw.store import operations
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.files import CHUNK
from llmgw.util.tasks import in_background, off_loop

REPAIR_WAIT = 60.0
"""Then the caller is told to come back. A node that shares the cache may hold the lock that the repair needs."""
_REMEMBERED = 20_000
_NOT_HERE = "this server's cache does not hold it"


class Files:
    """Serves cached files and notes to nodes and other servers, and repairs a file that is damaged."""

    def __init__(self, cluster: Cluster, guard: Guard) -> None:
        self._store, self._cache, self._guard = cluster.store, cluster.cache, guard
        self._cluster = cluster
        self.give_back = GiveBack(cluster, guard)
        self._digests = PieceDigests()
        self._repairs: dict[tuple[str, Role], Future[None]] = {}
        self._sent: dict[tuple[str, str], None] = {}
        """Who was lately sent which file, the earliest first."""

    async def fetch(self, body: bytes, context: Context) -> AsyncIterator[bytes]:
        role, name = (await self._guard.admit(context, Role.NODE, Role.SERVER)).identity
        request = await parsed(body, FetchRequest, context)
        sha256 = request.sha256
        async with self._giving(role, name, sha256, context):
            await self._repair(sha256, role, suspect=self._was_rejected(name, request))
            with self._cache.path(sha256).open("rb", buffering=0) as file:
                file.seek(request.offset)
                while chunk := await self._read(file, sha256, role):
                    await self._guard.admit(context, role)
                    self._note_sent(name, sha256)
                    yield chunk

    async def digests(self, body: bytes, context: Context) -> bytes:
        role, name = (await self._guard.admit(context, Role.NODE)).identity
        request = await parsed(body, FetchRequest, context)
        sha256 = request.sha256
        async with self._giving(role, name, sha256, context):
            await self._repair(sha256, role, suspect=False)
            batch = self._digests.from_piece(self._cache.path(sha256), request.offset // PIECE)
            async with self._repairing_bad_blocks(sha256, role):
                return await asyncio.wrap_future(batch)

    @asynccontextmanager
    async def _giving(self, role: Role, name: str, sha256: str, context: Context) -> AsyncIterator[None]:
        try:
            if role == Role.NODE and not await self._store.read(operations.granted, name, sha256):
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"that file is not meant for {name}")
            yield
        except (Refused, WrongDigest, OSError, OverflowError) as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the server's cache cannot give it: {error}")
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    async def _read(self, file: RawIOBase, sha256: str, role: Role) -> bytes:
        async with self._repairing_bad_blocks(sha256, role):
            return await asyncio.to_thread(file.read, CHUNK) or b""

    @asynccontextmanager
    async def _repairing_bad_blocks(self, sha256: str, role: Role) -> AsyncIterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EBADMSG):
                raise
            await self._repair(sha256, role, suspect=True)
            raise Unavailable("the server could not read its copy") from None

    def _note_sent(self, name: str, sha256: str) -> None:
        self._sent[name, sha256] = None
        if len(self._sent) > _REMEMBERED:
            del self._sent[next(iter(self._sent))]

    def _was_rejected(self, name: str, request: FetchRequest) -> bool:
        """Every receiver checks the digest, and asks again if it is wrong. So a sound file is not read twice."""
        if (name, request.sha256) not in self._sent:
            return False
        with suppress(FileNotFoundError):
            if 0 < request.offset < self._cache.path(request.sha256).stat().st_size:
                return False
        del self._sent[name, request.sha256]
        return True

    async def _repair(self, sha256: str, role: Role, *, suspect: bool) -> None:
        """One repair serves all who ask, and goes on if they leave."""

        def repair() -> None:
            if suspect:
                cache_repair.verify(self._cache, sha256)
            # Another server gets only what is here, or two that lack a file would ask each other for ever.
            if role == Role.NODE:
                cache_repair.bring(self._cluster, sha256)

        self._repairs = {key: each for key, each in self._repairs.items() if not each.done()}
        if (sha256, role) not in self._repairs:
            if not suspect and self._cache.path(sha256).exists():
                return
            self._repairs[sha256, role] = in_background(repair)
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._repairs[sha256, role]), REPAIR_WAIT)
        except TimeoutError:
            raise Unavailable("the server is verifying its copy, or fetching it again") from None

    async def holds(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.SERVER)
        request = await parsed(body, FetchRequest, context)
        try:
            return b"%d" % self._cache.path(request.sha256).stat().st_size
        except OSError:
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HERE)

    async def note(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.SERVER)
        request = await parsed(body, NoteRequest, context)
        note = None
        with suppress(Refused):
            note = await asyncio.to_thread(self._cache.own_note, request.kind, request.key)
        if note is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HERE)
        return note

    async def prepare(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.SERVER)
        request = await parsed(body, PrepareRequest, context)
        try:
            await off_loop(
                lambda: weights.prepare(self._cache, request.weights, lambda _: None, request.engine, "size")
            )
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except Refused as error:
            return str(error).encode(errors="replace")
        return b""
