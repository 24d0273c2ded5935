"""Lists, prunes and evicts from a server's cache. Each of these blocks, so call them off the loop."""

import logging
import socket
import uuid
from contextlib import suppress
from functools import partial

from llmgw.artifacts import contents
from llmgw.artifacts.weights_fetch import original_is_there
from llmgw.control.cache import needs as cache_needs
from llmgw.control.cache.survey import Item, files_in, survey
from llmgw.control.cluster import Cluster
from llmgw.proto.cache import CacheView, Pruned, RemoveRequest
from llmgw.proto.files import Blob
from llmgw.store import cache_notes, events, lost_files, operations
from llmgw.util.errors import LlmgwError, NotFound, Refused
from llmgw.util.files import explained, read_file
from llmgw.util.readable import format_size

log = logging.getLogger(__name__)

PRUNE_REQUEST = ("prune", "request")
"""A note in the store. It changes with each prune, which tells the other servers to prune too."""


def view(cluster: Cluster) -> CacheView:
    entries = [item.entry for item in survey(cluster, to_list=True)]
    free, reserve = cluster.cache.space.usage()
    return CacheView(folder=str(cluster.cache.root), free=free, reserve=reserve, entries=entries)


def prune(cluster: Cluster, author: str, *, dry_run: bool) -> Pruned:
    with cluster.cache.space.lock:
        items = survey(cluster)
        unused = [item for item in items if item.entry.unused]
        if not dry_run:
            _delete_on_record(cluster, author, f"pruned {_described(unused)}", unused)
    if cluster.store.shared and not dry_run:
        with cluster.store.writing() as db:
            cache_notes.put(db, *PRUNE_REQUEST, uuid.uuid4().hex.encode())
    only_copies = [item.entry for item in items if item.entry.only_copy and not item.entry.needed_by]
    return _pruned(unused, dry_run=dry_run).model_copy(update={"only_copies": only_copies})


def remove(cluster: Cluster, author: str, request: RemoveRequest) -> Pruned:
    """Removes all of these entries, also if they are only copies, or else none."""
    with cluster.cache.space.lock:
        by_id = {item.entry.id: item for item in survey(cluster, to_list=True)}
        for id in request.ids:
            if id not in by_id:
                raise NotFound(f"the cache has no entry {id[:80]!r}; `llmgw ctl cache list` shows their ids")
            if users := by_id[id].entry.needed_by:
                raise Refused(
                    f"{by_id[id].entry.source} is needed by {', '.join(users)}; nothing was removed"
                )
        items = [by_id[id] for id in dict.fromkeys(request.ids)]
        if not request.dry_run:
            _delete_on_record(cluster, author, f"removed from {_described(items)}", items)
    return _pruned(items, dry_run=request.dry_run)


def _delete_on_record(cluster: Cluster, author: str, what: str, items: list[Item]) -> None:
    def record() -> None:
        with cluster.store.writing() as db:
            events.record(db, author, what)

    try:
        record()
        recorded = True
    except LlmgwError:
        # The store's disk may be full, and this is how an operator frees it.
        recorded = False
    for item in items:
        _delete(item)
    if not recorded:
        record()
    _forget_what_is_gone(cluster)


def evict(cluster: Cluster, goal: int | None) -> None:
    """Removes what this cluster no longer needs, oldest first, until `goal` bytes are free, or else all of it."""
    space, evicted = cluster.cache.space, []
    with space.lock:
        for item in sorted(survey(cluster), key=lambda each: each.written_at):
            if item.entry.unused and item.own and (goal is None or space.usage()[0] < goal):
                _delete(item)
                evicted.append(item)
    if evicted:
        log.info("evicted from %s", _described(evicted))
        with suppress(LlmgwError), cluster.store.writing() as db:
            events.record(db, operations.SYSTEM, f"evicted from {_described(evicted)}")


def tidy(cluster: Cluster) -> None:
    cache = cluster.cache
    cache.make_private()
    needs = cache_needs.refresh(cluster)
    _settle_losses(cluster, needs)
    free, reserve = cache.space.usage()
    # Twice the reserve, so that the store does not live on the reserve alone while unused weights lie here.
    if free < 2 * reserve:
        evict(cluster, 2 * reserve)
    if cache.kept is None:
        return
    # Where the cache is on another disk than the state, an only copy could not simply be linked.
    for each in needs.contents:
        lacking = [blob for blob in each.blobs if cache.has(blob) and not cache.kept.has(blob)]
        if not (lacking and each.original and each.source.startswith("file:")):
            continue
        fits = 2 * sum(blob.size for blob in lacking) < cache.kept.space.usage()[0]
        if fits and not original_is_there(each.original):
            for blob in lacking:
                if not cache.verify([blob], lambda _: None):
                    cache.kept.write(blob, partial(read_file, cache.path(blob.sha256)), lambda _: None)


def _settle_losses(cluster: Cluster, needs: cache_needs.Needs) -> None:
    """A file is no longer lost once it is back, its original is back, or nothing needs it."""

    def original_is_back(blob: Blob) -> bool:
        return any(
            blob in each.blobs and each.original and original_is_there(each.original)
            for each in needs.contents
        )

    with cluster.store.reading() as db:
        lost = lost_files.every(db)
    settled = [
        b for b in lost if cluster.cache.has(b) or b.sha256 not in needs.by_digest or original_is_back(b)
    ]
    if settled:
        with cluster.store.writing() as db:
            lost_files.drop(db, settled)


def _delete(item: Item) -> None:
    for path in item.paths:
        with explained(path):
            path.unlink(missing_ok=True)


def _forget_what_is_gone(cluster: Cluster) -> None:
    held = set(files_in(cluster.cache))
    for each in contents.recorded(cluster.cache):
        if held.isdisjoint(blob.sha256 for blob in each.blobs):
            contents.forget(cluster.cache, each)


def _pruned(items: list[Item], *, dry_run: bool) -> Pruned:
    entries = [item.entry for item in items]
    return Pruned(dry_run=dry_run, removed=entries, freed=sum(entry.size for entry in entries))


def _described(items: list[Item]) -> str:
    sources = ", ".join(dict.fromkeys(item.entry.source for item in items))
    size = format_size(sum(item.entry.size for item in items))
    return f"the cache on {socket.gethostname()}: " + (f"{size} of {sources}" if items else "nothing")
