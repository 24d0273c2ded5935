"""One download serves many operations, and only one of them holds an activity for it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from temporalio import activity

from llmgw.activities import support
from llmgw.activities.support import Waiting, in_thread
from llmgw.proto.calls import Ref
from llmgw.proto.files import OnTransfer
from llmgw.store import operations
from llmgw.store.database import Store

T = TypeVar("T")

DOWNLOAD_ATTEMPTS = 8


@dataclass
class _Download:
    """A download under way, and the operations to wake at its end."""

    began: float = field(default_factory=time.monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    waiting: set[str] = field(default_factory=set)


class Downloads:
    """The downloads that this server's activities are doing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._under_way: dict[str, _Download] = {}

    async def run(self, what: str, ref: Ref, fetch: Callable[[OnTransfer], T]) -> T:
        """Raises `Waiting` if another activity has long been fetching `what`. `ref` is woken when that ends."""
        if (other := self._under_way.get(what)) is None:
            return await self._lead(what, fetch)
        # `Waiting` would start the count of attempts again, and a source that hangs would never be given up.
        if activity.info().attempt == 1:
            other.waiting.add(ref.id)
            try:
                await asyncio.wait_for(other.ended.wait(), other.began + support.PATIENCE - time.monotonic())
            except TimeoutError:
                raise Waiting("another operation's download") from None
        return await in_thread(fetch)

    async def _lead(self, what: str, fetch: Callable[[OnTransfer], T]) -> T:
        download = self._under_way[what] = _Download()
        try:
            return await in_thread(fetch)
        finally:
            del self._under_way[what]
            download.ended.set()
            if download.waiting:
                await self._store.write(operations.wake, list(download.waiting))
