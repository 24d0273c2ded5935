"""Keeps one key's request bodies from taking the memory, or the time, of other keys."""

import asyncio
from weakref import WeakValueDictionary

from llmgw.gateway.body import Body, parse_body
from llmgw.gateway.estimate import held_tokens
from llmgw.gateway.table import Key
from llmgw.relay.bounds import Share


class _KeyShare(Share):
    """One key's part of the memory, and its turn to have a large body parsed."""

    def __init__(self, owner: str) -> None:
        super().__init__(owner)
        self.parsing = asyncio.Lock()


class Uploads:
    """Gives each key its share of the memory, and parses large bodies one at a time."""

    def __init__(self) -> None:
        self._shares: WeakValueDictionary[str, _KeyShare] = WeakValueDictionary()
        self._parsing = asyncio.Lock()
        """Checking a body takes a few times its size."""

    def share_of(self, key: Key) -> _KeyShare:
        """It lives for as long as a connection refers to it."""
        return self._shares.get(key.sha256) or self._shares.setdefault(key.sha256, _KeyShare(key.sha256))

    async def parse_large(self, key: Key, content: bytes) -> Body:
        # The key's own lock comes first, so that keys take turns.
        async with self.share_of(key).parsing, self._parsing:
            body = await asyncio.to_thread(parse_body, content)
            if key.tpm is not None or key.budgets:
                await asyncio.to_thread(held_tokens, body)
            return body
