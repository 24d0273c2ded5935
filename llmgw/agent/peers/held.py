"""The sets of files that this node has, or is fetching. It serves no others."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from llmgw.artifacts.cache import Cache
from llmgw.proto.files import Blob
from llmgw.proto.peers import MOST_SETS, set_id
from llmgw.util.files import write_atomic

log = logging.getLogger(__name__)

_SETS = TypeAdapter(dict[str, list[Blob]])


class HeldSets:
    """Remembers which files make up each set, also across the agent's restarts."""

    def __init__(self, cache: Cache, record: Path) -> None:
        self._cache, self._record = cache, record
        self._lock = threading.Lock()
        self._fetching: Counter[str] = Counter()
        self._sets: dict[str, list[Blob]] = {}
        with suppress(OSError, ValidationError):
            self._sets = _SETS.validate_json(record.read_bytes())

    def files_of(self, id: str) -> list[Blob]:
        return self._sets.get(id, [])

    def is_fetching(self, id: str) -> bool:
        return id in self._fetching

    @contextmanager
    def fetching(self, blobs: Sequence[Blob]) -> Iterator[None]:
        id = set_id(blob.sha256 for blob in blobs)
        with self._lock:
            self._fetching[id] += 1
            if id not in self._sets:
                self._keep(self._sets | {id: list(blobs)})
        try:
            yield
        finally:
            with self._lock:
                self._fetching -= Counter([id])

    def whole(self) -> list[str]:
        """Those that have lost a file since, as to a full disk, are forgotten."""
        with self._lock:
            whole = [id for id, blobs in self._sets.items() if all(map(self._cache.has, blobs))][-MOST_SETS:]
            if len(kept := {*whole, *self._fetching}) < len(self._sets):
                self._keep({id: blobs for id, blobs in self._sets.items() if id in kept})
        return whole

    def _keep(self, sets: dict[str, list[Blob]]) -> None:
        self._sets = sets
        try:
            write_atomic(self._record, _SETS.dump_json(sets))
        except OSError as error:
            log.warning("cannot note this node's files in %s: %s", self._record, error.strerror)
