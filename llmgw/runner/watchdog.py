"""Notices an engine that answers HTTP but computes nothing.

Any sign of work clears it: tokens on their way to a caller, a counter of the engine's that moves, or CPU time
where the CPU does the computing. So a long prompt, a long queue and a long unstreamed answer are all safe.
"""

import asyncio
import json
import time
from contextlib import suppress

import psutil

from llmgw.proto.probe import has_computed, probe_request
from llmgw.proto.runner import Watch
from llmgw.relay.client import Pool
from llmgw.relay.errors import UpstreamError

LOOKS = 5
"""In a row, over `patience`, that must all find no sign of work."""
BUSY = 0.05
"""Of a core."""
MOST_BYTES = 4 * 2**20


class Traffic:
    """Tells the watchdog what the relay has seen of the engine's work. The watchdog clears the flags."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.tokens = False
        self.unanswered = False
        """A request ended with no token: its caller gave up, or the engine failed it."""


class Watchdog:
    """Notices when an engine owes answers and shows no sign of work."""

    def __init__(self, watch: Watch, engine: Pool, traffic: Traffic, pid: int) -> None:
        self._watch, self._engine, self._traffic, self._pid = watch, engine, traffic, pid
        self._every = watch.patience / LOOKS
        self._counters: list[bytes] | None = None
        self._cpu = 0.0

    async def until_stalled(self) -> None:
        traffic, quiet = self._traffic, 0
        traffic.tokens = traffic.unanswered = False
        probe: asyncio.Task[None] | None = None
        look_at = time.monotonic()
        try:
            while quiet <= LOOKS:
                await asyncio.sleep(look_at + self._every - time.monotonic())
                look_at = time.monotonic()
                owed = traffic.in_flight or traffic.unanswered or self._watch.probe_idle
                if not owed or traffic.tokens or await self._works() or traffic.tokens:
                    traffic.tokens = traffic.unanswered = False
                    quiet = 0
                    continue
                quiet += 1
                # The silence may be a caller's that reads slowly, or one request's that the engine choked on.
                if probe is None or probe.done():
                    probe = asyncio.create_task(self._probe())
        finally:
            if probe:
                probe.cancel()

    async def _probe(self) -> None:
        path, body = probe_request(self._watch.model, self._watch.task)
        with (
            suppress(UpstreamError),
            await self._engine.request(b"POST", path.encode(), json.dumps(body).encode()) as response,
        ):
            answer = await response.read_up_to(MOST_BYTES)
            if response.status == 200 and has_computed(self._watch.task, answer):
                self._traffic.tokens = True

    async def _works(self) -> bool:
        if self._watch.cpu_is_work:
            with suppress(psutil.Error):
                before, self._cpu = self._cpu, sum(psutil.Process(self._pid).cpu_times()[:2])
                if self._cpu - before > BUSY * self._every:
                    return True
        names = tuple(name.encode() for name in self._watch.counters)
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(self._every):
                with await self._engine.request(b"GET", b"/metrics") as response:
                    lines = (await response.read_up_to(MOST_BYTES)).splitlines()
            if response.status == 200:
                earlier, self._counters = self._counters, sorted(x for x in lines if x.startswith(names))
                return earlier is not None and earlier != self._counters
        return False
