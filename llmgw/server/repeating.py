"""Jobs that the server does again and again, and whose faults must not end it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from llmgw.util.errors import Unavailable

log = logging.getLogger(__name__)

LONGEST_REST = 30.0


async def repeat(what: str, job: Callable[[], Awaitable[None]], every: float, rest: int = 0) -> None:
    """After a run that took long, it waits `rest` times as long if that is more than `every`."""
    while True:
        began = time.monotonic()
        try:
            await job()
        except Unavailable as error:
            log.warning("%s waits: %s", what, error)
        except Exception:
            log.exception("%s has failed", what)
        await asyncio.sleep(max(every, min(rest * (time.monotonic() - began), LONGEST_REST)))
