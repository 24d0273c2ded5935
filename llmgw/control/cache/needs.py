"""Which cached files the cluster needs, and for what."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError
from sqlalchemy import Connection

from llmgw.artifacts import contents, weights, weights_fetch
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.contents import Contents
from llmgw.artifacts.layout import FileSet
from llmgw.control.cluster import Cluster
from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.proto.weights import Weights
from llmgw.store import models, replicas, servers
from llmgw.util.errors import Refused
from llmgw.util.files import explained, write_atomic

IN_PROGRESS = "an operation under way"


class Pin(NamedTuple):
    """The weights of one version of a model, and what needs them, if anything does."""

    weights: Weights
    needed_by: str | None


class Needs(NamedTuple):
    """Says what needs each cached file, and where the files came from."""

    by_digest: dict[str, set[str]]
    contents: list[Contents]
    """Of all that this cluster has used, needed or not."""


class _Sharer(Message):
    """What one of the clusters that share a cache tells the others."""

    state_dir: Path
    needed: list[str]


def pins(db: Connection) -> list[Pin]:
    """The weights of every version that the store knows, the latest of each model first."""
    needed = {(each.model, each.version): f"{each.model} (replicas)" for each in replicas.every(db)}
    for model in models.every(db):
        if not model.deleted:
            if model.previous is not None:
                needed[model.name, model.previous] = f"{model.name} (rollback)"
            needed[model.name, model.version] = model.name
    versions = sorted(models.all_versions(db).values(), key=lambda each: -each.version)
    return [Pin(each.weights, needed.get((each.model, each.version))) for each in versions if each.weights]


def applied(cluster: Cluster) -> list[Weights]:
    with cluster.store.reading() as db:
        found = pins(db)
    return [pin.weights for pin in sorted(found, key=lambda pin: pin.needed_by is None)]


def refresh(cluster: Cluster) -> Needs:
    """Also brings the records of the cache's contents up to date."""
    cache, needed = cluster.cache, defaultdict[str, set[str]](set)
    every = {each.key: each for each in contents.recorded(cache)}
    with cluster.store.reading() as db:
        known, granted = pins(db), servers.files_in_use(db)
    for pin in known:
        for each in _contents_of(cache, pin.weights):
            every[each.key] = each
            if any(map(cache.has, each.blobs)):
                # Its disk may be full, which is just when something must be evicted.
                with suppress(Refused):
                    contents.record(cache, each)
                    if each.original and each.source.startswith("file:"):
                        weights_fetch.keep(cache, each.original)
            for blob in each.blobs if pin.needed_by else ():
                needed[blob.sha256].add(str(pin.needed_by))
    for digest in (granted | cache.space.booked()) - needed.keys():
        needed[digest].add(IN_PROGRESS)
    with suppress(Refused):
        _tell_sharers(cluster, sorted(needed))
    for sharer in _other_sharers(cluster):
        for digest in sharer.needed:
            needed[digest].add(f"the cluster in {sharer.state_dir}")
    return Needs(dict(needed), list(every.values()))


def _contents_of(cache: Cache, pinned: Weights) -> Iterator[Contents]:
    for engine in weights.engines_for(pinned):
        for files in weights.file_sets(pinned, engine):
            is_local = not files.source.startswith("hf:")
            blobs = weights_fetch.blobs_of(cache, files)
            if is_local:
                blobs = [*blobs, *_originals_in_the_cache(cache, files)]
            if blobs:
                yield Contents(source=files.source, blobs=blobs, original=files if is_local else None)


def _originals_in_the_cache(cache: Cache, files: FileSet) -> Iterator[Blob]:
    """A local source can name a file of the cache itself."""
    paths, folder = files.originals(), cache.root.resolve() / "blobs"
    for file in files.files:
        path = Path(os.path.realpath(paths[file.name]))
        if path.parent == folder and contents.DIGEST.fullmatch(path.name):
            yield Blob(name=path.name, size=file.size, sha256=path.name)


def _own_file(cluster: Cluster) -> Path:
    return cluster.cache.root / "clusters" / f"{key_of(str(cluster.config.state_dir.absolute()))}.json"


def _tell_sharers(cluster: Cluster, needed: list[str]) -> None:
    text = _Sharer(state_dir=cluster.config.state_dir.absolute(), needed=needed).model_dump_json()
    file = _own_file(cluster)
    with explained(file):
        if not file.exists() or file.read_text(errors="replace") != text:
            write_atomic(cluster.cache.folder("clusters") / file.name, text)


def _other_sharers(cluster: Cluster) -> Iterator[_Sharer]:
    """A cluster counts for as long as its state is there, whether it runs or not."""
    for file in set(cluster.cache.root.glob("clusters/*.json")) - {_own_file(cluster)}:
        with explained(file), suppress(ValidationError, FileNotFoundError):
            sharer = _Sharer.model_validate_json(file.read_bytes())
            if sharer.state_dir.exists():
                yield sharer
            else:
                file.unlink()
