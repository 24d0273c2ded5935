"""The digests of a cached file's pieces, by which a node checks what a peer sends before it passes that on."""

import hashlib
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from llmgw.proto.peers import DIGESTS_AT_ONCE, PIECE
from llmgw.util.tasks import in_background

_KEPT = 8192
"""Batches. They cover 512 GiB, and take about 35 MB."""


def _digests(path: Path, batch: int) -> bytes:
    digests: list[bytes] = []
    with path.open("rb") as file:
        file.seek(batch * DIGESTS_AT_ONCE * PIECE)
        while len(digests) < DIGESTS_AT_ONCE and (piece := file.read(PIECE)):
            digests.append(hashlib.sha256(piece).digest())
    return b"".join(digests)


class PieceDigests:
    """Works out the digests a batch at a time, once for all who ask, so that no transfer waits for a whole file's."""

    def __init__(self) -> None:
        self._batches: dict[tuple[object, ...], Future[bytes]] = {}

    def from_piece(self, path: Path, piece: int) -> Future[bytes]:
        """Those of the batch that has this piece. The next batch is begun too, to be ready in time."""
        batch = piece // DIGESTS_AT_ONCE
        if (batch + 1) * DIGESTS_AT_ONCE * PIECE < path.stat().st_size:
            self._batch(path, batch + 1)
        return self._batch(path, batch)

    def _batch(self, path: Path, batch: int) -> Future[bytes]:
        # A file that was repaired is another file, with other digests.
        status = path.stat()
        key = path.name, status.st_ino, status.st_mtime_ns, batch
        known = self._batches.get(key)
        if known is None or (known.done() and known.exception()):
            known = self._batches[key] = in_background(partial(_digests, path, batch))
            if len(self._batches) > _KEPT:
                del self._batches[next(iter(self._batches))]
        return known
