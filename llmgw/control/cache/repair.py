"""Brings back a file that a node asks for, and that this server lacks or has a damaged copy of."""

from contextlib import suppress

from llmgw.artifacts import weights
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.weights_fetch import blobs_of
from llmgw.control.cache import needs
from llmgw.control.cache.peers import PooledCache, bring_weights
from llmgw.control.cluster import Cluster
from llmgw.proto.files import Blob, Transfer
from llmgw.util.errors import Unavailable


def _ignore_progress(_: Transfer) -> None:
    pass


def verify(cache: Cache, sha256: str) -> None:
    with suppress(FileNotFoundError):
        cache.verify(
            [Blob(name=sha256, size=cache.path(sha256).stat().st_size, sha256=sha256)], _ignore_progress
        )


def bring(cluster: Cluster, sha256: str) -> None:
    """Takes it from another copy, or else from the source of a model that has it."""
    cache, silent = cluster.cache, list[str]()
    if cache.path(sha256).exists():
        return
    if isinstance(cache, PooledCache):
        if cache.pull_noting(sha256, sha256[:12], _ignore_progress, silent):
            return
    elif cache.pull(sha256, sha256[:12], _ignore_progress):
        return
    with cluster.store.reading() as db:
        needed = [pin.weights for pin in needs.pins(db) if pin.needed_by]
    for pinned in needed:
        for engine in weights.engines_for(pinned):
            sets = weights.file_sets(pinned, engine)
            if any(blob.sha256 == sha256 for files in sets for blob in blobs_of(cache, files)):
                bring_weights(cache, pinned, _ignore_progress, engine)
                return
    if silent:
        raise Unavailable("; ".join(silent))
