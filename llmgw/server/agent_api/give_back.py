"""Takes from a node a file whose only copy on the servers was lost. Only its digest is trusted."""

import asyncio
from collections.abc import AsyncIterator, Iterator

import grpc

from llmgw.control.cluster import Cluster
from llmgw.security.identity import Role
from llmgw.server.agent_api.guard import Context, Guard
from llmgw.store import events, lost_files, operations
from llmgw.util.errors import LlmgwError, Unavailable
from llmgw.util.tasks import off_loop

CHUNK_WITHIN = 60.0


class GiveBack:
    """Receives from a node a file that the servers have lost."""

    def __init__(self, cluster: Cluster, guard: Guard) -> None:
        self._store, self._cache, self._guard = cluster.store, cluster.cache, guard

    async def take(self, messages: AsyncIterator[bytes], context: Context) -> bytes:
        _, node = (await self._guard.admit(context, Role.NODE)).identity
        chunks, loop = aiter(messages), asyncio.get_running_loop()
        sha256 = (await anext(chunks, b"")).decode(errors="replace")
        blob = next(
            (each for each in await self._store.read(lost_files.every) if each.sha256 == sha256), None
        )
        if blob is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no server has lost that file")

        async def next_chunk() -> bytes:
            try:
                return await asyncio.wait_for(anext(chunks, b""), CHUNK_WITHIN)
            except TimeoutError:
                raise Unavailable(f"{node} stopped sending {blob.name}") from None

        def read_from(offset: int) -> Iterator[bytes]:
            while chunk := asyncio.run_coroutine_threadsafe(next_chunk(), loop).result():
                yield chunk[offset:]
                offset = max(offset - len(chunk), 0)

        try:
            if not self._cache.has(blob):
                await off_loop(lambda: self._cache.write(blob, read_from, lambda _: None))
                what = f"{node} gave back {blob.name}, which the server had lost"
                await self._store.write(lambda db: events.record(db, operations.SYSTEM, what, node=node))
            await self._store.write(lost_files.drop, [blob])
        except LlmgwError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        return b""
