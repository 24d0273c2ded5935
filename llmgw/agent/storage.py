"""Frees a node's disk of the installs and weights that nothing uses, oldest first."""

import json
import logging
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from llmgw.agent.failed_logs import FailedLogs
from llmgw.agent.installs import Installs
from llmgw.host.disk_space import reserve_of
from llmgw.proto.agent_api import DesiredState
from llmgw.proto.runner import SPEC_FILE
from llmgw.util.errors import Refused
from llmgw.util.files import write_atomic
from llmgw.util.readable import format_size

log = logging.getLogger(__name__)

RESERVE = 0.1
MOST_RESERVE = 50 * 2**30
SPARE = 256 * 2**20
SETTLE = 1800.0
"""What was touched this recently may belong to a start or an install that is between two of its steps."""


class _Item(NamedTuple):
    """A file or folder that could be removed. Sorted, the first to remove comes first."""

    wanted: bool
    """A model that still exists would have to fetch it again."""
    last_used: float
    path: Path


class Storage:
    """Frees disk space by removing the installs and weights that no replica uses."""

    def __init__(self, data_dir: Path, own_cache: Path | None, settle: float = SETTLE) -> None:
        """A cache that is shared with a server or other nodes is not this node's to clean: pass None."""
        self._data = data_dir
        self._cache = own_cache
        self._settle = settle
        self._record = data_dir / "weights.json"
        self._lock = threading.RLock()
        self._fetching: Counter[str] = Counter()
        self._fetched_at: dict[str, float] = {}
        """By a clock that cannot be set, unlike the files' own times."""
        self.desired: DesiredState | None = None
        """Until a server has said which models exist, all weights count as wanted."""

    def note_weights(self, model: str, digests: Iterable[str]) -> None:
        """Makes these the files of `model` that are worth keeping, in place of an earlier version's."""
        with self._lock:
            write_atomic(self._record, json.dumps(self._weights() | {model: sorted(digests)}))

    def _weights(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._record.read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    @contextmanager
    def fetching(self, digests: list[str]) -> Iterator[None]:
        """Keeps these blobs, or installs of these names, from being evicted while they arrive and just after."""
        with self._lock:
            self._fetching.update(digests)
        try:
            yield
        finally:
            with self._lock:
                self._fetching -= Counter(digests)
                self._fetched_at |= dict.fromkeys(digests, time.monotonic())
                for digest in digests if self._cache else ():
                    with suppress(OSError):
                        os.utime(f"{self._cache}/blobs/{digest}")

    def tidy(self) -> None:
        """Keeps a reserve free, but not at the cost of weights that are wanted."""
        FailedLogs(self._data).tidy()
        reserve = min(int(shutil.disk_usage(self._data).total * RESERVE), MOST_RESERVE)
        self._evict(reserve, even_wanted=False)

    def free_up(self, goal: int) -> bool:
        """Whether that many bytes are free afterwards."""
        # A node that is out of service, as when it is lent, will need its weights again when it returns.
        away = self.desired is None or self.desired.away
        return self._evict(goal, even_wanted=not away)

    def make_room(self, size: int, what: str) -> None:
        needed = size + max(SPARE, reserve_of(shutil.disk_usage(self._data).total))
        if size > 0 and not self.free_up(needed):
            raise Refused(
                f"the disk that holds {self._data} is too full for {what}: it needs {format_size(needed)} "
                f"and has {format_size(self._free())}, with nothing left to clean up; free some space there"
            )

    def _free(self) -> int:
        return shutil.disk_usage(self._data).free

    def _evict(self, goal: int, *, even_wanted: bool) -> bool:
        with self._lock:
            for item in sorted(self._unused()) if self._free() < goal else ():
                if self._free() >= goal or (item.wanted and not even_wanted):
                    break
                log.info("removing %s to free disk space", item.path)
                if item.path.is_dir():
                    # Renamed first, so that a crash leaves no half of an install under its name.
                    renamed = item.path.with_name(f"removed-{time.time_ns()}")
                    shutil.rmtree(item.path.rename(renamed), ignore_errors=True)
                else:
                    item.path.unlink(missing_ok=True)
            return self._free() >= goal

    def _unused(self) -> Iterator[_Item]:
        installs = Installs(self._data)
        current = {installs.prefix(engine, each.prefix) for engine, each in installs.current().items()}
        # A replica keeps the install that it started with, also for its restarts.
        specs = "".join(spec.read_text() for spec in self._data.glob(f"replicas/*/{SPEC_FILE}"))
        loaded = {_inode(file) for file in self._data.glob("replicas/*/weights/**/*")}
        wanted = {
            digest
            for model, digests in self._weights().items()
            if self.desired is None or model in self.desired.models
            for digest in digests
        }
        paths = [
            path
            # A home holds only kernels, which its engine compiles again.
            for path in (*self._data.glob("engines/*/*"), *self._data.glob("homes/*"))
            if path.is_dir()
            and path not in current
            and not any(f"/{path.name}{end}" in specs for end in '/"')
        ]
        for pattern in ("blobs/*", "partial/*", "unpacked/*") if self._cache else ():
            assert self._cache is not None
            paths += [path for path in self._cache.glob(pattern) if _inode(path) not in loaded]
        now = time.monotonic()
        self._fetched_at = {name: at for name, at in self._fetched_at.items() if now - at < self._settle}
        for path in paths:
            if path.name in self._fetching or path.name in self._fetched_at:
                continue
            # The change time also moves when a replica's hard link to a file comes or goes. One that lies ahead
            # comes from a clock that was wrong, and must not keep the file until then.
            with suppress(FileNotFoundError):
                if abs(time.time() - (used := path.stat().st_ctime)) >= self._settle:
                    yield _Item(path.name in wanted, used, path)
        for path in self._cache.glob("damaged/*") if self._cache else ():
            yield _Item(False, 0, path)


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino
