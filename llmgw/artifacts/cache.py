"""Files stored under their sha256, and notes that say which files make up what.

No name or note holds an absolute path, so the folder can be shared, or copied to a site with no internet.
"""

import errno
import hashlib
import json
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial as bind
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from llmgw.artifacts import digests, transfer
from llmgw.artifacts.progress import Meter
from llmgw.artifacts.transfer import EndedEarly, ReadFrom, WrongDigest
from llmgw.host.disk_space import DiskSpace
from llmgw.proto.files import Blob, OnTransfer, Transfer
from llmgw.util.errors import BadInput
from llmgw.util.files import exclusive, explained, private_dir, read_file, size_of, write_atomic

log = logging.getLogger(__name__)

_PRIVATE = ("blobs", "partial", "damaged", "notes", "building", "clusters")
"""Folders that only the cache's owner may enter. An engine reads its files through links that are made for it."""

_Note = TypeVar("_Note", bound=BaseModel)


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


def _close(folder: Path) -> None:
    try:
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        # A cache that is another user's, or on a read-only disk, is its owner's to close.
        if error.errno not in (errno.ENOENT, errno.EPERM, errno.EROFS):
            raise


def _inode(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_ino
    return None


class Cache:
    """Stores files under their digests, with the notes that describe them, for any number of processes."""

    def __init__(self, root: Path, kept: Path | None = None) -> None:
        self.root = Path(root).absolute()
        self.space = DiskSpace(self.root)
        self.kept = Cache(kept) if kept else None
        """A server's second home for copies of `file:` models, which outlives the deletion of the cache."""
        self.on_lost: Callable[[str, list[Blob]], None] = lambda source, blobs: None
        """A server's way to ask its nodes for files that it cannot fetch again."""

    def path(self, sha256: str) -> Path:
        # A digest can come from a node, and must not name a file outside the cache.
        if not re.fullmatch(r"[0-9a-f]{64}", sha256):
            raise BadInput(f"{sha256[:80]!r} is not a sha256 digest")
        return self.root / "blobs" / sha256

    def partial_path(self, sha256: str) -> Path:
        """Where the file grows until it is whole."""
        return self.root / "partial" / self.path(sha256).name

    def has(self, blob: Blob) -> bool:
        """Goes by the size alone. `verify` reads the file."""
        return size_of(self.path(blob.sha256)) == blob.size

    def verify(self, blobs: Iterable[Blob], on_transfer: OnTransfer) -> list[Blob]:
        """Reads the blobs, moves the damaged ones to `damaged/`, and returns those that are then missing."""
        wanted = list(blobs)
        here = {
            self.path(blob.sha256): blob for blob in wanted if size_of(self.path(blob.sha256)) is not None
        }
        total = sum(blob.size for blob in here.values())
        with explained(self.root):
            inodes = {path: _inode(path) for path in here}
            for path in digests.damaged(
                {path: path.name for path in here},
                lambda done: on_transfer(Transfer(what="verifying cached files", done=done, total=total)),
            ):
                # Another process may have put a good copy there meanwhile.
                if _inode(path) == inodes[path]:
                    log.warning("%s is damaged (%s)", here[path].name, path)
                    # Not deleted: with a wrong byte, an only copy is still worth more than nothing.
                    with suppress(FileNotFoundError):
                        path.replace(self.folder("damaged") / path.name)
        return [blob for blob in wanted if not self.has(blob)]

    def gather(self, blobs: Iterable[Blob], on_transfer: OnTransfer, *, verify: bool = True) -> bool:
        """Whether they can all be had without their source. It tries for each, whatever became of the others."""
        missing = self.verify(blobs, on_transfer) if verify else [b for b in blobs if not self.has(b)]
        pulled = [self.pull(blob.sha256, blob.name, on_transfer) for blob in missing]
        return all(pulled)

    def pull(self, sha256: str, name: str, on_transfer: OnTransfer) -> bool:
        """Whether a copy elsewhere gave the file. A server among several asks the others too."""
        if self.kept is None or (size := size_of(self.kept.path(sha256))) is None:
            return False
        blob = Blob(name=name, size=size, sha256=sha256)
        if self.kept.verify([blob], on_transfer):
            return False
        if not self.link_from(self.kept, sha256):
            self.write(blob, bind(read_file, self.kept.path(sha256)), on_transfer)
        return True

    def link_from(self, other: "Cache", sha256: str) -> bool:
        """Shares the other's file, which takes no space. Returns False where the two are on different disks."""
        fresh = self.folder("partial") / f"{sha256}.{uuid.uuid4().hex}"
        with explained(self.root):
            try:
                fresh.hardlink_to(other.path(sha256))
            except OSError as error:
                if error.errno in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP):
                    return False
                raise
            self._publish(fresh, sha256)
            # Renaming does nothing if both names are already one file's.
            fresh.unlink(missing_ok=True)
        return True

    def held(self, blob: Blob) -> int:
        """How many of the blob's bytes are here, those of an unfinished transfer included."""
        if self.has(blob):
            return blob.size
        return min(size_of(self.partial_path(blob.sha256)) or 0, blob.size)

    def space_for(self, blobs: Iterable[Blob], what: str) -> AbstractContextManager[None]:
        """Books the space that the blobs still need, and keeps them from eviction meanwhile."""

        def lacking(blob: Blob) -> int:
            return blob.size - self.held(blob)

        return self.space.book({blob.sha256: bind(lacking, blob) for blob in blobs}, what)

    def receive(self, blob: Blob, read_from: ReadFrom, on_transfer: OnTransfer) -> Path:
        """Has a sound copy of the blob in the cache, and returns its path. The source is the last resort."""
        self.gather([blob], on_transfer)
        return self.write(blob, read_from, on_transfer)

    def write(self, blob: Blob, read_from: ReadFrom, on_transfer: OnTransfer) -> Path:
        """Stores the blob, going on from where any earlier attempt ended, and returns its path."""
        path = self.path(blob.sha256)
        if self.has(blob):
            return path
        meter = Meter(blob.name, blob.size, on_transfer)

        def wait() -> None:
            meter.done = self.held(blob)
            meter.beat()

        with self.space_for([blob], blob.name), self.lock(blob.sha256, wait):
            if not self.has(blob):
                partial = self.folder("partial") / blob.sha256
                # A power cut can leave a partial file with wrong bytes, which is no fault of the source.
                attempts = 2 if self.held(blob) else 1
                for _ in range(attempts):
                    if transfer.complete(partial, blob, read_from, meter, self.space):
                        break
                else:
                    raise WrongDigest(
                        f"{blob.name} arrived with the wrong sha256 digest and was discarded; "
                        "if this happens again, its source or a proxy on the way is damaged"
                    )
                transfer.flush(partial, meter.beat, self.root)
                self._publish(partial, blob.sha256)
        meter.done = blob.size
        meter.report()
        return path

    def write_twice(self, blob: Blob, read_from: ReadFrom, on_transfer: OnTransfer) -> Path:
        """For reading from a server, which verifies and repairs a file that it is asked for again."""
        with suppress(WrongDigest, EndedEarly):
            return self.write(blob, read_from, on_transfer)
        return self.write(blob, read_from, on_transfer)

    def adopt(self, file: Path, name: str, beat: Callable[[], None]) -> Blob:
        """Moves in a file that was made inside the cache's folder."""
        blob = Blob(name=name, size=size_of(file) or 0, sha256=transfer.digest_of(file, beat).hexdigest())
        transfer.flush(file, beat, self.root)
        self._publish(file, blob.sha256)
        return blob

    def put(self, name: str, content: bytes) -> Blob:
        blob = Blob(name=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())
        if self.verify([blob], lambda _: None):
            with explained(self.root):
                write_atomic(self.folder("blobs") / blob.sha256, content, 0o644)
        return blob

    def _publish(self, file: Path, sha256: str) -> None:
        with explained(self.root):
            file.chmod(0o644)
            file.replace(self.folder("blobs") / sha256)
            (self.root / "damaged" / sha256).unlink(missing_ok=True)

    def folder(self, *names: str) -> Path:
        path = self.root.joinpath(*names)
        with explained(self.root):
            if names[0] in _PRIVATE:
                _close(private_dir(self.root / names[0]))
            path.mkdir(parents=True, exist_ok=True)
        return path

    def make_private(self) -> None:
        """Closes the folders of a cache that release 0.1.0 made, or that was copied here."""
        with explained(self.root):
            for name in _PRIVATE:
                _close(self.root / name)

    def lock(self, key: str, beat: Callable[[], None]) -> AbstractContextManager[None]:
        return exclusive(self.root / "locks" / key, beat)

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

    def note_at_hand(self, kind: str, key: str) -> bytes | None:
        """Like `find_note`, but it never waits for another server."""
        return self.own_note(kind, key)

    def find_notes(self, kind: str, key: str) -> list[bytes | None]:
        return [self.find_note(kind, key)]

    def own_note(self, kind: str, key: str) -> bytes | None:
        with explained(self.root), suppress(FileNotFoundError):
            return (self.root / "notes" / kind / f"{key}.json").read_bytes()
        return self.kept.own_note(kind, key) if self.kept else None

    def keep_note(self, kind: str, key: str, content: bytes) -> None:
        with explained(self.root):
            write_atomic(self.folder("notes", kind) / f"{key}.json", content, 0o644)
