"""Tells every node at once which gateways are revoked, and hears after a restore what the nodes were told."""

import asyncio
from collections.abc import AsyncIterator

from sqlalchemy import Connection

from llmgw.control.restore import waiting
from llmgw.proto.agent_api import Revocations
from llmgw.security.identity import Role
from llmgw.server.agent_api.guard import Context, Guard, abort_if_invalid, abort_on_error
from llmgw.store import certificates, restores, revocations
from llmgw.store.database import Store
from llmgw.util.tasks import Throttle


class RevocationFeed:
    """Streams the list of revoked gateways to nodes."""

    def __init__(self, store: Store, guard: Guard) -> None:
        self._store = store
        self._guard = guard
        self._mark: int | None = None
        self._current = Revocations()
        self._changed = asyncio.Event()
        self._throttle = Throttle(0.02, longest_wait=0.1)

    async def open(self) -> None:
        if await self._store.read(revocations.mark) is None:
            await self._store.write(revocations.ensure_mark)
        await self.refresh()

    def _read(self, db: Connection) -> tuple[int | None, Revocations]:
        with self._throttle.working():
            mark, gateways = revocations.mark(db), self._current.gateways
            if mark != self._mark:
                gateways = certificates.revoked_gateways(db)
            # A restore begins only with a server's start, so one that has sent a mark need not look again.
            waits = self._current.mark is None and restores.held(db).everything
            return mark, Revocations(gateways=gateways, mark=None if waits else mark)

    async def refresh(self) -> None:
        await self._throttle.turn()
        self._mark, latest = await self._store.read(self._read)
        if latest != self._current:
            self._current = latest
            self._changed.set()
            self._changed = asyncio.Event()

    async def follow(self, body: bytes, context: Context) -> AsyncIterator[bytes]:
        holder = await self._guard.admit(context, Role.NODE)
        async with abort_if_invalid(context), abort_on_error(context):
            kept = Revocations.model_validate_json(body)
            if self._current.mark is None and kept.mark is not None:
                await self._store.write(waiting.hear_mark, holder.identity.name, kept.mark)
        while True:
            changed = self._changed
            yield self._current.model_dump_json().encode()
            await changed.wait()
            await self._guard.admit_again(holder, context, Role.NODE)
