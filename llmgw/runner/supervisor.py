"""Keeps the engine running, and says in the status how that goes."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmgw.engines.failures import Diagnosis, diagnose
from llmgw.engines.registry import ENGINES
from llmgw.proto.runner import LOG_TAIL_CHARS, FailureKind, RunnerSpec
from llmgw.relay.client import Pool
from llmgw.relay.errors import UpstreamError
from llmgw.runner import confine, gpus, weights
from llmgw.runner.engine import Engine
from llmgw.runner.log import EngineLog
from llmgw.runner.ports import CannotClose, Ports
from llmgw.runner.status import StatusFile
from llmgw.runner.watchdog import Traffic, Watchdog
from llmgw.util.errors import LlmgwError
from llmgw.util.tasks import off_loop

log = logging.getLogger(__name__)

WAITING = "it waits for another engine on its GPU to load"
MAX_BACKOFF = 60.0
PEER_WAIT_BACKOFFS = 15
"""Times the backoff: how long a rank that lost its peer leaves that peer to say why."""
HEALTH_TIMEOUT = 10.0
TERMINATE_WAITS = (1.0, 4.0)
"""After each SIGTERM. It takes two, because llama.cpp hangs on the first if a stream was open."""


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


async def _ends_first(work: Coroutine[Any, Any, None], engine: Engine) -> bool:
    """Runs `work` for as long as the engine runs, and says whether it came to its end."""
    task = asyncio.create_task(work)
    try:
        done, _ = await asyncio.wait([task, engine.exited], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
    if task in done:
        task.result()
    return task in done


class Supervisor:
    """Runs the engine, restarts it after a crash or a stall, and gives up when that cannot help."""

    def __init__(
        self,
        spec: RunnerSpec,
        folder: Path,
        status: StatusFile,
        output: EngineLog,
        pool: Pool,
        traffic: Traffic,
    ) -> None:
        self._spec = spec
        self._folder = folder
        self._status = status
        self._output = output
        self._pool = pool
        self._traffic = traffic
        self._ports = Ports(spec)
        self._engine: Engine | None = None

    async def run(self) -> None:
        """Returns when it gives up. Cancelling it leaves the engine running, for `stop`."""
        crashes, has_served = 0, False
        while True:
            log_start = self._output.end
            try:
                await off_loop(lambda: weights.verify(self._folder))
                async with gpus.turn_to_load(self._spec.gpus, self._note_wait):
                    restarts = self._status.current.restarts
                    engine = await self._start(restarts=restarts + 1 if crashes else restarts)
                    in_time = bool(self._spec.rank) or await self._load(engine)
            except CannotClose as error:
                self._report("failed", str(error), failure="node")
                return
            except (OSError, ValueError, LlmgwError) as error:
                self._report("failed", f"cannot start the engine: {error}")
                return
            stalled = served = False
            if in_time and not engine.exited.done():
                self._status.update(state="ready", detail="")
                ready_at = time.monotonic()
                # A later rank is `ready` at once, and no request is relayed to it.
                served = not self._spec.rank
                has_served |= served
                stalled = await self._watch(engine)
                if time.monotonic() - ready_at >= self._spec.stable_after:
                    crashes = 0
            code = await self._kill(engine)
            crashes += 1
            found = await asyncio.to_thread(self._diagnose, self._output.since(log_start), code, served)
            # An engine that has served here can do so again, as once the driver has freed its last run's memory.
            kind = "transient" if has_served and found.kind != "peer" else found.kind
            self._status.update(exit_code=code, log_tail=found.log_tail, pid=None, started=None, failure=kind)
            if code == confine.CANNOT_START and found.log_tail.startswith(confine.PREFIX):
                self._report("failed", found.log_tail.removeprefix(confine.PREFIX).strip(), failure="node")
                return
            what = self._what_happened(found, code, in_time, stalled)
            if self._spec.rank is not None:
                await self._fail_rank(f"rank {self._spec.rank}: {what}", kind)
                return
            if not in_time or kind in ("node", "model"):
                self._report("failed", what)
                return
            if crashes >= self._spec.max_crashes:
                self._report("failed", f"{what} (crash {crashes} in a row)")
                return
            wait = min(self._spec.backoff * 2 ** min(crashes - 1, 30), max(MAX_BACKOFF, self._spec.backoff))
            self._report("backoff", f"{what}; it starts again in {wait:g} s")
            await asyncio.sleep(wait)

    async def stop(self, hurry: asyncio.Future[None]) -> None:
        """Returns once the engine's group is gone. With `hurry` done, it is not asked first."""
        if (engine := self._engine) is None:
            return
        for wait in TERMINATE_WAITS:
            if not engine.exited.done() and not hurry.done():
                engine.terminate()
                await asyncio.wait([engine.exited, hurry], timeout=wait, return_when=asyncio.FIRST_COMPLETED)
        self._status.update(exit_code=await self._kill(engine), pid=None, started=None)

    def _diagnose(self, text: str, code: int, served: bool) -> Diagnosis:
        if (engine := ENGINES.get(self._spec.engine)) is None:
            return Diagnosis(text[-LOG_TAIL_CHARS:])
        # A later rank is not told when its replica begins to take requests, so any of its errors may quote one.
        private = served or bool(self._spec.rank)
        return diagnose(
            engine.failures, text, self._spec.command, exit_code=code, served=served, private=private
        )

    def _what_happened(self, found: Diagnosis, code: int, in_time: bool, stalled: bool) -> str:
        if found.fix:
            return f"{found.cause}. Fix: {found.fix}"
        if stalled and self._spec.watch:
            what = f"the engine made no token for {self._spec.watch.patience:g} s"
        elif not in_time:
            what = f"the engine was not ready within {self._spec.load_timeout:g} s"
        else:
            what = f"the engine {describe_exit(code)}"
        if found.cause:
            return f"{what} after {found.cause}; see `llmgw ctl logs {self._spec.replica}`"
        return what

    async def _fail_rank(self, detail: str, kind: FailureKind) -> None:
        """Its peers could never meet a new one. The server stops them, and starts all afresh."""
        if kind == "peer":
            # The first rank to fail has all the others stopped, and the one with the cause may still be ending.
            self._report("backoff", detail)
            await asyncio.sleep(PEER_WAIT_BACKOFFS * self._spec.backoff)
        self._report("failed", detail)

    def _note_wait(self) -> None:
        if self._status.current.detail != WAITING:
            self._status.update(detail=WAITING)

    async def _watch(self, engine: Engine) -> bool:
        """Returns when the engine has ended, or with True when it has stalled."""
        if self._spec.watch is None:
            await asyncio.wait([engine.exited])
            return False
        watchdog = Watchdog(self._spec.watch, self._pool, self._traffic, engine.pid)
        return await _ends_first(watchdog.until_stalled(), engine)

    async def _start(self, restarts: int) -> Engine:
        if not self._spec.command:
            raise ValueError("its command is empty")
        spec = await asyncio.to_thread(gpus.with_current_gpus, self._spec)
        engine = self._engine = Engine(spec, self._folder, self._output, self._ports)
        if self._status.current.detail == WAITING:
            self._status.update(detail="")
        self._status.update(
            state="loading", pid=engine.pid, started=engine.started, session=os.getsid(0), restarts=restarts
        )
        return engine

    async def _kill(self, engine: Engine) -> int:
        code = await engine.kill()
        self._engine = None
        return code

    def _report(self, state: str, detail: str, **changes: object) -> None:
        log.warning("%s", detail)
        self._status.update(state=state, detail=detail[:1000], **changes)

    async def _load(self, engine: Engine) -> bool:
        """Whether the engine became healthy, or ended, within the time limit."""
        try:
            async with asyncio.timeout(self._spec.load_timeout):
                await _ends_first(self._until_healthy(), engine)
        except TimeoutError:
            return False
        return True

    async def _until_healthy(self) -> None:
        began = time.monotonic()
        while True:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(HEALTH_TIMEOUT):
                    with await self._pool.request(b"GET", self._spec.health_path.encode()) as response:
                        await response.read_up_to(4096)
                        if response.status == 200:
                            return
            # The wait adds about a hundredth to the load time, for a small model and a large one.
            await asyncio.sleep(min(max(0.02, (time.monotonic() - began) / 100), 1.0))
