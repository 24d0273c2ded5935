"""The memory that one machine's workers share. Nothing in it needs its writer to stay alive."""

import fcntl
import mmap
import os
import tempfile
import threading
import time
from contextlib import AbstractContextManager, suppress
from hashlib import blake2b
from itertools import compress
from pathlib import Path

from llmgw.relay.errors import ApiError

WINDOW = 60
"""Seconds in the minute of a limit."""
RING = WINDOW + 1
PREFIXES = 1 << 19
TURNS = 1 << 16
WAITING = 1 << 14
_PROBES = 64


def hash_of(name: str) -> int:
    """Stands for a name, alike in every worker. Never 0, and it fits a word."""
    return int.from_bytes(blake2b(name.encode(errors="replace"), digest_size=8).digest()) >> 1 or 1


def _words(count: int) -> memoryview:
    # Anonymous and shared: forked workers inherit it, and a page costs nothing until it is written.
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


class Lock:
    """Keeps other workers out of the shared memory. It is the kernel's, so it dies with its holder."""

    def __init__(self) -> None:
        # Not a memfd, which the Python that `make install` brings cannot make.
        self._file, name = tempfile.mkstemp(prefix="llmgw-gateway-")
        Path(name).unlink()

    def __enter__(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN)


class Counters:
    """Counts something for each key, backend or model, over all workers.

    A row is found by a hash, and holds the second of its last use, a count for each worker, and `extra` words.

    A worker writes only its own count, so a dead one's can be wiped. A row that counts nothing and has not
    been used for a minute says nothing, and goes to whoever needs one.
    """

    def __init__(self, rows: int, workers: int, extra: int = 0) -> None:
        """`rows` is a power of two."""
        self.width = 1 + workers + extra
        self.words = _words(rows * self.width)
        self._hashes = _words(rows)
        self._last = rows - 1
        self._workers = workers

    def find(self, wanted: int) -> int:
        """Where the row's counts start. Hold the lock: the place is good until it is released with no count."""
        row = wanted & self._last
        if self._hashes[row] != wanted:
            row = self._search(wanted)
        return row * self.width + 1

    def borrow(self, wanted: int, now: float) -> memoryview:
        """The row's counts, which stay its own for most of a minute even if they count nothing. Hold the lock."""
        row = self.find(wanted)
        self.words[row - 1] = int(now)
        return self.words[row : row + self._workers]

    def _search(self, wanted: int) -> int:
        hashes, words = self._hashes, self.words
        for probe in range(_PROBES):
            row = (wanted + probe) % len(hashes)
            if hashes[row] == wanted:
                return row
            if not hashes[row]:
                hashes[row] = wanted
                return row
        long_ago = time.monotonic() - WINDOW
        for probe in range(_PROBES):
            row = (wanted + probe) % len(hashes)
            start = row * self.width
            if words[start] <= long_ago and not any(words[start + 1 : start + 1 + self._workers]):
                words[start : start + self.width] = memoryview(bytes(8 * self.width)).cast("q")
                hashes[row] = wanted
                return row
        message = "the gateway tracks too many keys or replicas at once; spread them over more gateways"
        raise ApiError(503, "gateway_full", message, retry_after=WINDOW)

    def rows(self) -> list[tuple[int, int]]:
        """Each hash, and where its counts start."""
        used = compress(range(len(self._hashes)), self._hashes)
        return [(self._hashes[row], row * self.width + 1) for row in used]

    def wipe(self, worker: int) -> None:
        for row, used in enumerate(self._hashes):
            if used:
                self.words[row * self.width + 1 + worker] = 0


class Shared:
    """Holds all that workers share: counters, cached prefixes, turns in queues, and pipes to wake each other.

    Made before the workers are forked. Each then sets `worker` to its own number.
    """

    def __init__(self, workers: int = 1) -> None:
        self.workers = workers
        self.worker = 0
        # A lone worker needs none, and a thread's lock is the cheapest thing that `with` takes.
        self.lock: AbstractContextManager[object] = Lock() if workers > 1 else threading.RLock()
        self.keys = Counters(1 << 16, workers, extra=2 * RING)
        self.backends = Counters(1 << 16, workers)
        self.queues = Counters(1 << 14, workers, extra=4 * workers)
        self.spending = Counters(1 << 16, workers, extra=workers)
        # These two need no lock and forget on a collision, which costs a cache miss or a place in a queue.
        self.prefixes = _words(PREFIXES).cast("B").cast("Q")
        self.turns = _words(TURNS)
        self.waiting = _words(4 * WAITING)
        self.wakeups = [os.pipe2(os.O_NONBLOCK) for _ in range(workers)] if workers > 1 else []

    def wake(self, worker: int) -> None:
        """Makes a worker look at its queues."""
        with suppress(BlockingIOError):
            os.write(self.wakeups[worker][1], b"!")

    def forget(self, worker: int) -> None:
        """Frees what a dead worker held."""
        for counters in (self.keys, self.backends, self.queues, self.spending):
            counters.wipe(worker)
        for other in range(len(self.wakeups)):
            self.wake(other)
