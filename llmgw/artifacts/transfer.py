"""Completes an unfinished file of the cache from its source, and checks its digest."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from llmgw.artifacts.progress import Meter, read_ahead, with_heartbeats
from llmgw.host.disk_space import DiskSpace
from llmgw.proto.files import Blob
from llmgw.util.errors import Unavailable
from llmgw.util.files import explained, read_file, size_of

FLUSH_EVERY = 64 * 2**20
ReadFrom = Callable[[int], Iterable[bytes]]
"""Gives a file's bytes from an offset on."""


class WrongDigest(Unavailable):
    """A file arrived whole, and is not the one that was asked for."""


class EndedEarly(Unavailable):
    """A source came to its end before the file did."""


def complete(partial: Path, blob: Blob, read_from: ReadFrom, meter: Meter, space: DiskSpace) -> bool:
    """Appends what the file lacks. Removes it and returns False if it is then not the blob."""
    with explained(space.root):
        partial.touch()
    meter.done = flushed = offset = size_of(partial) or 0
    wrote = space.watch(blob.name)
    meter.report()
    digest = digest_of(partial, meter.beat)
    if offset < blob.size:
        with explained(space.root):
            # Unbuffered, so that all that was reported as done outlives `kill -9`.
            file = partial.open("ab", buffering=0)
        with file, closing(read_ahead(lambda: read_from(offset), meter.beat)) as chunks:
            for chunk in chunks:
                digest.update(chunk)
                if meter.done + len(chunk) > blob.size:
                    break
                with explained(space.root):
                    rest = memoryview(chunk)
                    while rest:
                        rest = rest[file.write(rest) :]
                wrote(len(chunk))
                meter.add(len(chunk))
                if meter.done - flushed >= FLUSH_EVERY:
                    # Starts writing these pages out, so that the disk works during the transfer and not
                    # after it. Being dirty, they stay cached for the engine that is about to load them.
                    os.posix_fadvise(file.fileno(), flushed, meter.done - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = meter.done
            else:
                if meter.done < blob.size:
                    raise EndedEarly(f"{blob.name} ended after {meter.done} of {blob.size} bytes")
    if digest.hexdigest() == blob.sha256 and size_of(partial) == blob.size:
        return True
    partial.unlink()
    return False


def digest_of(path: Path, beat: Callable[[], None]) -> "hashlib._Hash":
    digest = hashlib.sha256()
    for chunk in read_file(path):
        digest.update(chunk)
        beat()
    return digest


def flush(path: Path, beat: Callable[[], None], cache_root: Path) -> None:
    """A blob's bytes must reach the disk before its name does."""

    def sync() -> None:
        with explained(cache_root), path.open("rb") as file:
            os.fsync(file.fileno())

    # Flushing gigabytes to a slow disk can outlast a heartbeat's timeout.
    with_heartbeats(sync, beat)
