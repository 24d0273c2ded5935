"""Sorts the files in a server's cache by where they came from, what needs them, and whether they may go."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.artifacts import contents, pins
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.contents import Contents, Note
from llmgw.artifacts.layout import FileSet
from llmgw.artifacts.weights_fetch import original_is_there
from llmgw.control.cache import needs as cache_needs
from llmgw.control.cluster import Cluster
from llmgw.proto.cache import CacheEntry, Kind
from llmgw.proto.files import Blob
from llmgw.store import nodes, operations, slurm
from llmgw.util.files import explained, locked

INSTALLS = "installs"


@dataclass
class Item:
    """An entry of the cache's listing, with what is needed to remove it."""

    entry: CacheEntry
    paths: list[Path]
    own: bool
    """This cluster has used it, so it is not something that was prefetched for later."""
    written_at: float
    """Only for the order of eviction."""


@dataclass
class _Origin:
    """Says where one cached file came from, and what keeps it."""

    source: str
    kind: Kind
    own: bool = False
    only_copy: bool = False
    needed_by: set[str] = field(default_factory=set)
    name: str | None = None


class _Engines(NamedTuple):
    """The versions of engines that nodes have, by which older packages are known to be unused."""

    installed: set[tuple[str, str]]
    installing: bool

    def superseded(self, engine: tuple[str, str]) -> bool:
        """Whether every node that has this engine has moved to another version."""
        has_another = any(name == engine[0] for name, _ in self.installed)
        return has_another and engine not in self.installed and not self.installing


def _engines(db: Connection) -> _Engines:
    return _Engines(
        {(name, each.version) for node in nodes.every(db) for name, each in node.engines.items()},
        any(operation.ref.kind == "InstallEngine" for operation in operations.running(db)),
    )


def survey(cluster: Cluster, *, to_list: bool = False) -> list[Item]:
    """Unless it is `to_list` them, it asks the Hub only if the answer could let something go."""
    cache, needs = cluster.cache, cache_needs.refresh(cluster)
    held = files_in(cache)
    origins = {name: origin for name, origin in _origins(cluster, needs.contents).items() if name in held}
    for name, origin in origins.items():
        origin.needed_by = origin.needed_by | needs.by_digest.get(name, set())
    downloads = [origin for origin in origins.values() if not origin.source.startswith(("file:", "shared:"))]
    if to_list or any(not each.needed_by and not each.only_copy for each in downloads):
        _mark_those_out_of_reach(downloads)
    # A file that is being copied has no note until the last of its model is done.
    busy = (
        {cache_needs.IN_PROGRESS}
        if cache.space.booked() or any(map(_is_written, _partials(cache)))
        else set()
    )
    groups = defaultdict[tuple[str, Kind, tuple[str, ...], bool, bool], dict[Blob, list[Path]]](dict)
    for name, paths in held.items():
        origin = origins.get(name) or _Origin("unknown", "unknown", only_copy=True, needed_by=busy)
        needed_by = needs.by_digest.get(name, set()) | origin.needed_by
        kind, only_copy, own = origin.kind, origin.only_copy, origin.own
        if all(path.parent.name == "partial" for path in paths):
            kind, only_copy, own = "unfinished", False, True
            needed_by = needs.by_digest.get(name, set())
            if any(map(_is_written, paths)):
                needed_by = needed_by or {cache_needs.IN_PROGRESS}
        with explained(paths[0]), suppress(FileNotFoundError):
            # An unfinished copy or conversion has no digest yet.
            blob = Blob(name=origin.name or name, size=paths[0].stat().st_size, sha256=name.ljust(64, "0"))
            groups[origin.source, kind, tuple(sorted(needed_by)), only_copy, own][blob] = paths
    items = []
    for (source, kind, users, only_copy, own), files in groups.items():
        entry = CacheEntry(
            id=key_of(source, kind, sorted(blob.sha256 for blob in files))[:12],
            source=source,
            kind=kind,
            size=sum(blob.size for blob in files),
            needed_by=list(users),
            only_copy=only_copy,
            files=list(files),
        )
        paths = [path for each in files.values() for path in each]
        items.append(Item(entry, paths, own, max(map(_written_at, paths))))
    return sorted(items, key=lambda item: (item.entry.source, item.entry.id))


def _written_at(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _partials(cache: Cache) -> Iterator[Path]:
    return cache.root.glob("partial/*")


def _is_written(partial: Path) -> bool:
    """Whether any process is writing this unfinished file."""
    try:
        with locked(partial.parent.parent / "locks" / partial.name, wait=False):
            return False
    except BlockingIOError:
        return True
    except OSError:
        return False


def files_in(cache: Cache) -> dict[str, list[Path]]:
    """Every place that has each digest's file, whole ones first."""
    found = defaultdict[str, list[Path]](list)
    for folder in ("blobs", "damaged", "partial"):
        for each in (cache, cache.kept) if cache.kept else (cache,):
            for path in sorted(each.root.glob(f"{folder}/*")):
                if contents.DIGEST.fullmatch(path.name.ljust(64, "0")) and path.is_file():
                    found[path.name].append(path)
    return found


def _origins(cluster: Cluster, used: list[Contents]) -> dict[str, _Origin]:
    """A later rule below overrides an earlier one, since it knows more."""
    cache, notes = cluster.cache, list(contents.other_notes(cluster.cache))
    with cluster.store.reading() as db:
        engines, containers = _engines(db), slurm.settings(db).container_files
    found: dict[str, _Origin] = {}
    for note in sorted(notes, key=lambda note: (note.kind != "served", note.kind == "converted")):
        found |= {digest: _origin_by_note(note) for digest in note.digests}
    for files in containers.values():
        for blob in filter(None, (files.enroot, files.pyxis, files.enroot_caps)):
            found[blob.sha256] = _Origin("packages", "packages", needed_by={INSTALLS}, name=blob.name)
    in_conda_sets = Counter(digest for note in notes if note.kind == "conda" for digest in note.digests)
    # One that stays goes last, since versions of an engine have packages in common.
    builds = [(each, engines.superseded(each.engine)) for each in used if each.engine]
    for each, superseded in sorted(builds, key=lambda build: not build[1]):
        for blob in each.blobs:
            stays = not superseded or in_conda_sets[blob.sha256] > 1
            needed_by = {INSTALLS} if stays else set()
            found[blob.sha256] = _Origin(each.source, "packages", True, False, needed_by, blob.name)
    return found | _origins_of_weights(cache, [each for each in used if not each.engine])


def _origins_of_weights(cache: Cache, used: list[Contents]) -> dict[str, _Origin]:
    # An original that was put back has another modification time, and so a record of its own.
    can_copy_again = {
        (each.source, blob.sha256)
        for each in used
        if not _cannot_copy_again(cache, each.original)
        for blob in each.blobs
    }
    found: dict[str, _Origin] = {}
    for each in used:
        for blob in each.blobs:
            only_copy = (each.source, blob.sha256) not in can_copy_again
            # A file that two sources gave is an only copy if it is for either.
            if only_copy or blob.sha256 not in found:
                found[blob.sha256] = _Origin(each.source, "weights", True, only_copy, name=blob.name)
    return found


def _mark_those_out_of_reach(downloads: list[_Origin]) -> None:
    """A site can lose its way to the Hub, and a repository can be deleted or closed, so it asks each time."""
    unneeded_first = sorted(downloads, key=lambda origin: bool(origin.needed_by))
    sources = dict.fromkeys(each.source for each in unneeded_first if each.source.startswith("hf:"))
    offered = pins.still_offered(list(sources))
    for origin in downloads:
        # For packages, that the Hub answers is the only sign that the site has internet.
        can_fetch = origin.source in offered if origin.source in sources else bool(offered)
        origin.only_copy = origin.only_copy or not can_fetch


def _origin_by_note(note: Note) -> _Origin:
    if note.kind == "served":
        return _Origin("a local model that this cluster does not know", "weights", only_copy=True)
    if note.kind == "converted":
        return _Origin("a conversion of a model from the Hub", "weights")
    if note.kind == "pins" and str(note.fields.get("source")).startswith("hf:"):
        return _Origin(note.fields["source"], "weights")
    return _Origin("packages", "packages", needed_by={INSTALLS})


def _cannot_copy_again(cache: Cache, original: FileSet | None) -> bool:
    if original is None:
        return False
    own_folders = {each.root.resolve() for each in (cache, cache.kept) if each}
    paths = [Path(os.path.realpath(path)) for path in original.originals().values()]
    return not original_is_there(original) or any(own_folders & set(path.parents) for path in paths)
