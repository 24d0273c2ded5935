"""Files stored under their sha256, and notes that say which files make up what.

No name or note holds an absolute path, so the folder can be shared, or copied to a site with no internet.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from llmgw.artifacts.progress import Meter, patiently, read_ahead
from llmgw.host.files import explain, write_atomic
from llmgw.proto.errors import BadInput, Refused, Unavailable
from llmgw.proto.files import Blob, OnTransfer

CHUNK = 2**20
FLUSH_EVERY = 64 * 2**20
# Left free, so that a large download does not take the store's last block with it.
_SPARE = 64 * 2**20

ReadFrom = Callable[[int], Iterable[bytes]]
"""Gives a file's bytes from an offset on."""

_Note = TypeVar("_Note", bound=BaseModel)


class WrongDigest(Unavailable):
    """A file arrived whole, and is not the one that was asked for."""


class EndedEarly(Unavailable):
    """A source came to its end before the file did."""


def default_root(configured: Path | None) -> Path:
    if named := os.environ.get("LLMGW_CACHE"):
        return Path(named).expanduser().absolute()
    if configured is not None:
        return configured
    if os.geteuid() == 0:
        return Path("/var/cache/llmgw")
    xdg = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (xdg if xdg.is_absolute() else Path.home() / ".cache") / "llmgw"


def key_of(*parts: object) -> str:
    """A file name that stands for JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explain(error, path) from error


@contextmanager
def exclusive(path: Path, beat: Callable[[], None]) -> Iterator[None]:
    """Excludes other threads and processes, and calls `beat` for as long as it waits."""
    with explained(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while True:
            with explained(path), suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            beat()
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def _size(path: Path) -> int | None:
    with explained(path), suppress(FileNotFoundError):
        return path.stat().st_size
    return None


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = Path(root).absolute()

    def path(self, sha256: str) -> Path:
        # A digest can come from a node, and must not name a file outside the cache.
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise BadInput(f"{sha256[:80]!r} is not a sha256 digest")
        return self.root / "blobs" / sha256

    def has(self, blob: Blob) -> bool:
        return _size(self.path(blob.sha256)) == blob.size

    def gather(self, blobs: Iterable[Blob], on_transfer: OnTransfer) -> bool:
        """Whether they can all be had without their source. A server among several asks the others."""
        return all(map(self.has, blobs))

    def pull(self, sha256: str, name: str, on_transfer: OnTransfer) -> bool:
        """Whether another server gave the file. Here there is none."""
        return False

    def held(self, blob: Blob) -> int:
        """How many of the blob's bytes are here, those of an unfinished transfer included."""
        if self.has(blob):
            return blob.size
        return min(_size(self.root / "partial" / blob.sha256) or 0, blob.size)

    def receive(self, blob: Blob, read_from: ReadFrom, on_transfer: OnTransfer) -> Path:
        """Stores the blob, going on from where any earlier attempt ended, and returns its path."""
        path = self.path(blob.sha256)
        if self.has(blob):
            return path
        meter = Meter(blob.name, blob.size, on_transfer)

        def wait() -> None:
            meter.done = self.held(blob)
            meter.beat()

        with self.lock(blob.sha256, wait):
            if not self.has(blob):
                partial = self.folder("partial") / blob.sha256
                resumed = self.held(blob) > 0
                # A power cut can leave a partial file with wrong bytes, which is no fault of the source.
                if not self._fill(partial, blob, read_from, meter) and not (
                    resumed and self._fill(partial, blob, read_from, meter)
                ):
                    raise WrongDigest(
                        f"{blob.name} arrived with the wrong sha256 digest and was discarded; "
                        "if this happens again, its source or a proxy on the way is damaged"
                    )
                self._publish(partial, blob.sha256)
        meter.done = blob.size
        meter.report()
        return path

    def _fill(self, partial: Path, blob: Blob, read_from: ReadFrom, meter: Meter) -> bool:
        """Completes the partial file. Removes it and returns False if it is not the blob."""
        with explained(self.root):
            partial.touch()
        meter.done = flushed = offset = _size(partial) or 0
        self.need_room(blob.size - offset, blob.name)
        meter.report()
        digest = self._hash(partial, meter.beat)
        if offset < blob.size:
            with explained(self.root):
                # Unbuffered, so that all that was reported as done outlives `kill -9`.
                file = partial.open("ab", buffering=0)
            with file, closing(read_ahead(lambda: read_from(offset), meter.beat)) as chunks:
                for chunk in chunks:
                    digest.update(chunk)
                    if meter.done + len(chunk) > blob.size:
                        break
                    with explained(self.root):
                        rest = memoryview(chunk)
                        while rest:
                            rest = rest[file.write(rest) :]
                    meter.add(len(chunk))
                    if meter.done - flushed >= FLUSH_EVERY:
                        # Starts writing these pages out, so that the disk works during the transfer and not
                        # after it. Being dirty, they stay cached for the engine that is about to load them.
                        os.posix_fadvise(file.fileno(), flushed, meter.done - flushed, os.POSIX_FADV_DONTNEED)
                        flushed = meter.done
                else:
                    if meter.done < blob.size:
                        raise EndedEarly(f"{blob.name} ended after {meter.done} of {blob.size} bytes")
        if digest.hexdigest() == blob.sha256 and _size(partial) == blob.size:
            self._sync(partial, meter.beat)
            return True
        partial.unlink()
        return False

    def adopt(self, file: Path, name: str, beat: Callable[[], None]) -> Blob:
        """Moves in a file that was made inside the cache's folder."""
        blob = Blob(name=name, size=_size(file) or 0, sha256=self._hash(file, beat).hexdigest())
        self._sync(file, beat)
        self._publish(file, blob.sha256)
        return blob

    def put(self, name: str, content: bytes) -> Blob:
        blob = Blob(name=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())
        if not self.has(blob):
            with explained(self.root):
                write_atomic(self.folder("blobs") / blob.sha256, content, 0o644)
        return blob

    def _hash(self, path: Path, beat: Callable[[], None]) -> "hashlib._Hash":
        digest = hashlib.sha256()
        with explained(self.root), path.open("rb") as file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
                beat()
        return digest

    def _sync(self, path: Path, beat: Callable[[], None]) -> None:
        """A blob is trusted by its name and size, so its bytes must reach the disk before its name does."""

        def sync() -> None:
            with explained(self.root), path.open("rb") as file:
                os.fsync(file.fileno())

        # Flushing gigabytes to a slow disk can outlast a heartbeat's timeout.
        patiently(sync, beat)

    def _publish(self, file: Path, sha256: str) -> None:
        with explained(self.root):
            file.chmod(0o644)
            file.replace(self.folder("blobs") / sha256)

    def need_room(self, size: int, what: str) -> None:
        with explained(self.root):
            free = shutil.disk_usage(self.folder("blobs")).free
        if size > 0 and free < size + _SPARE:
            raise Refused(
                f"the disk that holds {self.root} is too full for {what}: it needs "
                f"{(size + _SPARE) // 2**20:,} MiB and has {free // 2**20:,} MiB; "
                "free some space, or set LLMGW_CACHE to a folder on a larger disk"
            )

    def folder(self, *names: str) -> Path:
        path = self.root.joinpath(*names)
        with explained(self.root):
            path.mkdir(parents=True, exist_ok=True)
        return path

    @contextmanager
    def lock(self, key: str, beat: Callable[[], None]) -> Iterator[None]:
        with exclusive(self.root / "locks" / key, beat):
            yield

    def recall(self, kind: str, key: str, model: type[_Note]) -> _Note | None:
        """A note, or None if it is missing or damaged: all that a note says can be worked out again."""
        with suppress(ValidationError):
            return model.model_validate_json(self.find_note(kind, key) or b"")
        return None

    def recall_all(self, kind: str, key: str, model: type[_Note]) -> list[_Note]:
        """For a note that is a list, to which each of several servers may have added."""
        found = []
        for content in self.find_notes(kind, key):
            with suppress(ValidationError):
                found.append(model.model_validate_json(content or b""))
        return found

    def remember(self, kind: str, key: str, note: BaseModel) -> None:
        if self.own_note(kind, key) != (content := note.model_dump_json().encode()):
            self.keep_note(kind, key, content)

    def find_note(self, kind: str, key: str) -> bytes | None:
        return self.own_note(kind, key)

    def find_notes(self, kind: str, key: str) -> list[bytes | None]:
        return [self.find_note(kind, key)]

    def own_note(self, kind: str, key: str) -> bytes | None:
        with explained(self.root), suppress(FileNotFoundError):
            return (self.root / "notes" / kind / f"{key}.json").read_bytes()
        return None

    def keep_note(self, kind: str, key: str, content: bytes) -> None:
        with explained(self.root):
            write_atomic(self.folder("notes", kind) / f"{key}.json", content, 0o644)
