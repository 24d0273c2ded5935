"""Hands out cached files: to a node those meant for it, wherever they are, and to a server whatever is here."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import grpc
from pydantic import ValidationError

from llmgw.artifacts import weights
from llmgw.commands.cluster import Cluster
from llmgw.commands.peers import PooledCache
from llmgw.host.tasks import in_background, off_loop
from llmgw.proto.base import Message
from llmgw.proto.door import FetchRequest, NoteRequest, PrepareRequest
from llmgw.proto.errors import Refused, Unavailable
from llmgw.proto.yamlfile import explain
from llmgw.security.identity import Role
from llmgw.store import operations
from llmgw.worker.door.guard import Context, Guard

CHUNK = 2**20
_NOT_HERE = "this server's cache does not hold it"
M = TypeVar("M", bound=Message)


async def _parsed(body: bytes, model: type[M], context: Context) -> M:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, explain(error)[:1000])


class Files:
    def __init__(self, cluster: Cluster, guard: Guard) -> None:
        self._store, self._cache, self._guard = cluster.store, cluster.cache, guard
        self._pulls: dict[str, Future[bool]] = {}

    async def fetch(self, body: bytes, context: Context) -> AsyncIterator[bytes]:
        role, name = (await self._guard.admit(context, Role.NODE, Role.SERVER)).identity
        request = await _parsed(body, FetchRequest, context)
        try:
            if role == Role.NODE:
                if not await self._store.read(operations.granted, name, request.sha256):
                    await context.abort(
                        grpc.StatusCode.PERMISSION_DENIED, f"that file is not meant for {name}"
                    )
                await self._bring(request.sha256)
            with self._cache.path(request.sha256).open("rb", buffering=0) as file:
                file.seek(request.offset)
                while chunk := await asyncio.to_thread(file.read, CHUNK):
                    await self._guard.admit(context, role)
                    yield chunk
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except (Refused, OSError, OverflowError) as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the server's cache cannot give it: {error}")

    async def _bring(self, sha256: str) -> None:
        """One transfer serves all the nodes that ask, and goes on if they leave."""
        cache = self._cache
        if isinstance(cache, PooledCache) and not cache.path(sha256).exists():
            self._pulls = {digest: pull for digest, pull in self._pulls.items() if not pull.done()}
            if sha256 not in self._pulls:
                self._pulls[sha256] = in_background(lambda: cache.pull(sha256, sha256[:12], lambda _: None))
            await asyncio.wrap_future(self._pulls[sha256])

    async def holds(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.SERVER)
        request = await _parsed(body, FetchRequest, context)
        try:
            return b"%d" % self._cache.path(request.sha256).stat().st_size
        except OSError:
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HERE)

    async def note(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.SERVER)
        request = await _parsed(body, NoteRequest, context)
        note = None
        with suppress(Refused):
            note = await asyncio.to_thread(self._cache.own_note, request.kind, request.key)
        if note is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_HERE)
        return note

    async def prepare(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.SERVER)
        request = await _parsed(body, PrepareRequest, context)
        try:
            await off_loop(
                lambda: weights.prepare(self._cache, request.weights, lambda _: None, request.engine)
            )
        except Unavailable as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except Refused as error:
            return str(error).encode(errors="replace")
        return b""
