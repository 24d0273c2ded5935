"""CPU and heap profiles of the server, as folded stacks, which flame graph tools read."""

import asyncio
import sys
import threading
import time
import traceback
import tracemalloc
from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import PlainTextResponse

from llmgw.api.backend import TheCluster
from llmgw.api.roles import needs
from llmgw.util.errors import NotFound, Refused
from llmgw.util.tasks import off_loop

SAMPLE_EVERY = 0.01
Seconds = Annotated[float, Query(gt=0, le=300)]


async def _enabled(cluster: TheCluster) -> None:
    if not cluster.config.debug_pprof:
        raise NotFound("profiles are off; set `debug_pprof: true` in server.yaml and restart the server")


router = APIRouter(
    prefix="/debug",
    tags=["debug"],
    dependencies=[*needs("admin"), Depends(_enabled)],
    responses={404: {"description": "`debug_pprof` is off."}},
)


def _folded(stacks: Counter[str]) -> PlainTextResponse:
    return PlainTextResponse("".join(f"{stack} {weight}\n" for stack, weight in stacks.most_common()))


@router.get("", include_in_schema=False)
@router.get("/pprof")
@router.get("/pprof/", include_in_schema=False)
async def profiles() -> list[str]:
    """List the profiles."""
    return ["/debug/pprof/profile?seconds=5", "/debug/pprof/heap?seconds=5"]


def _sample(seconds: float) -> Counter[str]:
    """Weighs each thread's stack by the microseconds of CPU that the thread used since the last sample."""
    stacks: Counter[str] = Counter()
    used: dict[int, int] = {}
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        frames = sys._current_frames()
        for thread in threading.enumerate():
            if thread is threading.current_thread() or thread.native_id is None or thread.ident not in frames:
                continue
            try:
                # Linux's clock for one thread. `pthread_getcpuclockid` may crash on a thread that has just ended.
                now = time.clock_gettime_ns(~thread.native_id << 3 | 6) // 1000
            except OSError:
                continue
            if spent := now - used.get(thread.native_id, now):
                calls = [frame.f_code.co_qualname for frame, _ in traceback.walk_stack(frames[thread.ident])]
                stacks[";".join(reversed(calls))] += spent
            used[thread.native_id] = now
        time.sleep(SAMPLE_EVERY)
    return stacks


@router.get("/pprof/profile", response_class=PlainTextResponse)
async def cpu_profile(seconds: Seconds = 5) -> PlainTextResponse:
    """Profile the server's CPU time, in microseconds by stack."""
    return _folded(await off_loop(lambda: _sample(seconds)))


@router.get("/pprof/heap", response_class=PlainTextResponse)
async def heap_profile(seconds: Seconds = 5) -> PlainTextResponse:
    """Profile the bytes that the server allocates in this time and still holds."""
    # Tracing is too slow to leave on.
    if tracemalloc.is_tracing():
        raise Refused("a heap profile is being taken; try again when it has ended")
    tracemalloc.start(16)
    try:
        await asyncio.sleep(seconds)
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    return _folded(
        Counter({";".join(map(str, s.traceback)): s.size for s in snapshot.statistics("traceback")})
    )
