"""Keeps a reserve free on the disk that holds a cache, however many files are being written to it."""

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from llmgw.util.errors import Refused
from llmgw.util.files import explain
from llmgw.util.readable import format_size

LEAST_RESERVE = 128 * 2**20
MOST_RESERVE = 5 * 2**30
CHECK_EVERY = 4 * 2**20

Writes = Mapping[str, Callable[[], int]]
"""For each file that is to be written, by its digest or key, how many bytes it still lacks."""


def reserve_of(disk_size: int) -> int:
    return min(max(disk_size // 10, LEAST_RESERVE), MOST_RESERVE)


class DiskSpace:
    """Keeps writes to a cache from using up its disk's reserve.

    Writers in one process book their space ahead. Those in others are noticed by the checks while writing.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._booked: list[Writes] = []
        self.lock = threading.RLock()
        """Held while deciding what to evict, so that nothing is booked meanwhile."""
        self.evict: Callable[[int], object] | None = None
        """Tries to have this many bytes free. Only the owner of a cache knows what may go."""

    def usage(self) -> tuple[int, int]:
        """The free bytes, and the reserve."""
        try:
            disk = shutil.disk_usage(next(p for p in (self.root, *self.root.parents) if p.exists()))
        except OSError as error:
            raise explain(error, self.root) from error
        return disk.free, reserve_of(disk.total)

    def booked(self) -> set[str]:
        with self.lock:
            return {key for writes in self._booked for key in writes}

    @contextmanager
    def book(self, writes: Writes, what: str) -> Iterator[None]:
        """Refuses writes that would not fit beside those already booked. A file booked twice counts once."""
        with self.lock:
            others = {key: left for each in self._booked for key, left in each.items()}
            self._booked.append(writes)
            try:
                if size := sum(left() for key, left in writes.items() if key not in others):
                    self._require(size, sum(left() for left in others.values()), what)
            except BaseException:
                self._booked.pop()
                raise
        try:
            yield
        finally:
            with self.lock:
                self._booked.remove(writes)

    def need(self, size: int, what: str) -> None:
        with self.book({f"room for {what}": lambda: max(size, 0)}, what):
            pass

    def watch(self, what: str) -> Callable[[int], None]:
        """A function to call with the size of each write. It raises once the disk is down to its reserve."""
        unchecked = 0

        def wrote(count: int) -> None:
            nonlocal unchecked
            unchecked += count
            if unchecked >= CHECK_EVERY:
                unchecked = 0
                with self.lock:
                    self._require(0, 0, what)

        return wrote

    def _require(self, size: int, promised: int, what: str) -> None:
        free, reserve = self.usage()
        if free < size + promised + reserve and self.evict:
            self.evict(size + promised + reserve)
            free, _ = self.usage()
        if free >= size + promised + reserve:
            return
        facts = [f"it needs {format_size(size)}"] if size else []
        facts.append(f"{format_size(free)} is free")
        if promised:
            facts.append(f"other downloads need {format_size(promised)}")
        raise Refused(
            f"the disk that holds {self.root} is too full for {what}: {', '.join(facts)}, and "
            f"{format_size(reserve)} must stay free; free some space (on a server, see `llmgw ctl cache list`), "
            "or set `cache_dir` to a folder on a larger disk"
        )
