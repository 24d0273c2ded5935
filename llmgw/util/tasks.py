"""Small tools for the daemons' event loops."""

import asyncio
import gc
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def freeze_imports() -> Iterator[None]:
    """For a daemon's imports. Searching them for garbage would add a quarter to its start, and find none."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # Reading a large fleet makes objects by the hundred thousand, and next to no cycles.
        gc.set_threshold(20_000, 20, 20)
        gc.enable()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a thread of its own, which does not keep the process from exiting."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again in the caller
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


async def off_loop(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_background(work))


async def pause(until: asyncio.Event, at_most: float) -> None:
    """Waits for the event, and clears it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most):
            await until.wait()
    until.clear()


class Throttle:
    """Holds a job that every change asks for to a share of one core, so that a burst of changes shares its runs.

    After a quiet spell the job runs at once, and a cheap one is hardly ever held up.
    """

    def __init__(self, share: float, longest_wait: float = 1.0) -> None:
        self._rest = 1 / share - 1
        self._longest_wait = longest_wait
        self._next = 0.0

    async def turn(self) -> None:
        if (wait := self._next - time.monotonic()) > 0:
            await asyncio.sleep(wait)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Counts this thread's CPU time, so that a slow disk or a busy machine adds no wait."""
        began = time.thread_time()
        try:
            yield
        finally:
            self._next = time.monotonic() + min((time.thread_time() - began) * self._rest, self._longest_wait)


async def first_of(*jobs: Coroutine[Any, Any, Any]) -> None:
    """Runs the jobs until one ends, raises its error if it has one, and cancels the rest in the order given."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
    for task in done:
        task.result()


async def wait_for_stop_signal() -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await stop.wait()
