"""Keeps `on_transfer` beating through work that blocks. It is only ever called on the caller's thread."""

import contextvars
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

from llmgw.proto.files import OnTransfer, Transfer

BEAT_SECONDS = 0.2
_AT_ONCE = 4

_Item = TypeVar("_Item")


class Meter:
    """Passes progress on, at most once a beat."""

    def __init__(self, what: str, total: int | None, on_transfer: OnTransfer, done: int = 0) -> None:
        self.done = done
        self._what, self._total, self._on_transfer = what, total, on_transfer
        self._due = 0.0

    def report(self) -> None:
        self._due = time.monotonic() + BEAT_SECONDS
        self._on_transfer(Transfer(what=self._what, done=self.done, total=self._total))

    def beat(self) -> None:
        if time.monotonic() >= self._due:
            self.report()

    def add(self, count: int) -> None:
        self.done += count
        self.beat()


def read_ahead(start: Callable[[], Iterable[_Item]], beat: Callable[[], None]) -> Generator[_Item]:
    """Reads on a thread, so that a stalled source neither stops the beat nor delays a cancellation."""
    handed: queue.Queue[tuple[_Item] | BaseException | None] = queue.Queue(8)
    abandoned = threading.Event()

    def hand(item: tuple[_Item] | BaseException | None) -> bool:
        while not abandoned.is_set():
            with suppress(queue.Full):
                handed.put(item, timeout=BEAT_SECONDS)
                return True
        return False

    def read() -> None:
        try:
            for chunk in start():
                if not hand((chunk,)):
                    return
        except BaseException as error:  # noqa: BLE001 - raised again on the caller's thread
            hand(error)
        else:
            hand(None)

    threading.Thread(target=contextvars.copy_context().run, args=(read,), daemon=True).start()
    try:
        while True:
            try:
                item = handed.get(timeout=BEAT_SECONDS)
            except queue.Empty:
                beat()
                continue
            if item is None:
                return
            if isinstance(item, BaseException):
                raise item
            yield item[0]
    finally:
        abandoned.set()


def with_heartbeats(work: Callable[[], _Item], beat: Callable[[], None]) -> _Item:
    """Makes one call that blocks, beating until it returns."""
    (result,) = read_ahead(lambda: [work()], beat)
    return result


class _Abandoned(Exception):
    """Ends a job whose result is no longer wanted."""


def in_parallel(
    what: str,
    total: int,
    jobs: Sequence[tuple[int, Callable[[OnTransfer], object]]],
    on_transfer: OnTransfer,
) -> None:
    """Runs jobs, each given with the bytes it already has, as one transfer. The first fault stops all."""
    done = [already for already, _ in jobs]
    abandoned = threading.Event()

    def run(index: int) -> None:
        def note(transfer: Transfer) -> None:
            if abandoned.is_set():
                raise _Abandoned
            done[index] = transfer.done

        jobs[index][1](note)

    on_transfer(Transfer(what=what, done=sum(done), total=total))
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        running = {pool.submit(run, index) for index in range(len(jobs))}
        while running:
            ended, running = wait(running, BEAT_SECONDS, FIRST_EXCEPTION)
            for job in ended:
                job.result()
            on_transfer(Transfer(what=what, done=sum(done), total=total))
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
