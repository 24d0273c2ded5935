"""Brings one set of pinned files into the cache, by downloading, copying or converting them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from llmgw.artifacts import child, web
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.hub import Hub
from llmgw.artifacts.layout import FileSet
from llmgw.artifacts.pins import CHILD, parse
from llmgw.artifacts.progress import Meter
from llmgw.artifacts.transfer import EndedEarly, WrongDigest
from llmgw.artifacts.tree import changed, open_regular
from llmgw.proto.files import Blob, OnTransfer, Transfer
from llmgw.proto.weights import ServedFiles, Source
from llmgw.util.errors import BadInput, NotFound
from llmgw.util.files import CHUNK, explained

# Raise it when the converter's output changes, so that models are converted again.
_CONVERTER_VERSION = 1

Check = Literal["digest", "size", "none"]
"""How files that were fetched before are checked. With `none`, a copy or a conversion may even be gone."""


class Lost(NotFound):
    """The copy of a local source is gone or damaged, and its original cannot replace it."""

    def __init__(self, words: str, source: str = "", blobs: Sequence[Blob] = ()) -> None:
        super().__init__(words)
        self.source, self.blobs = source, list(blobs)


def fetch(cache: Cache, wanted: FileSet, on_transfer: OnTransfer, check: Check = "digest") -> ServedFiles:
    source = parse(wanted.source)
    if source.scheme == "shared" and not wanted.converted_to:
        return _shared(source, wanted)
    if source.scheme == "hf" and not wanted.converted_to:
        blobs = _download(cache, source, wanted, on_transfer, verify=check == "digest")
    else:
        blobs = _build(cache, source, wanted, on_transfer, check).blobs
    if source.scheme == "file":
        keep(cache, wanted)
    if wanted.format == "gguf" or wanted.converted_to:
        return ServedFiles(entry=blobs[0].name, blobs=blobs)
    places = {wanted.blob_name(file): wanted.place(file) for file in wanted.files}
    return ServedFiles(entry=".", blobs=blobs, places={b: place for b, place in places.items() if b != place})


def blobs_of(cache: Cache, wanted: FileSet) -> list[Blob]:
    """Those that `fetch` gives for these files, as far as that is known without fetching."""
    if parse(wanted.source).scheme == "hf" and not wanted.converted_to:
        return _hub_blobs(wanted)
    return next((served.blobs for _, served in _built_before(cache, wanted)), [])


def keep(cache: Cache, wanted: FileSet) -> None:
    """Gives a local source's copies a second name outside the cache, where that takes no space."""
    if cache.kept is None:
        return
    for key, served in _built_before(cache, wanted):
        cache.kept.remember("served", key, served)
        for blob in served.blobs:
            if cache.has(blob) and not _same_file(cache.path(blob.sha256), cache.kept.path(blob.sha256)):
                cache.kept.link_from(cache, blob.sha256)
        return


def original_is_there(wanted: FileSet) -> bool:
    """Whether a local source still has every file as it was pinned."""
    paths = wanted.originals()
    try:
        found = [paths[file.name].stat() for file in wanted.files]
    except OSError:
        return False
    return [(each.st_size, each.st_mtime_ns) for each in found] == [
        (f.size, f.mtime_ns) for f in wanted.files
    ]


def _same_file(one: Path, other: Path) -> bool:
    with suppress(FileNotFoundError):
        return one.samefile(other)
    return False


def _keys(wanted: FileSet) -> list[str]:
    """The key of the note on what was made of these files, and then those of earlier converters' notes."""
    source = parse(wanted.source)
    # Files from the Hub are known by their digests, so a commit that changes only the README costs nothing.
    place = None if source.scheme == "hf" else source.location
    files = [(file.name, file.size, file.sha256, file.mtime_ns) for file in wanted.files]
    if not wanted.converted_to:
        return [key_of(place, files, None)]
    conversions = [(wanted.converted_to, version) for version in range(_CONVERTER_VERSION, 0, -1)]
    return [
        key_of(place, files, (each, wanted.base_head_size) if wanted.base_head_size else each)
        for each in conversions
    ]


def _built_before(cache: Cache, wanted: FileSet) -> Iterator[tuple[str, ServedFiles]]:
    for key in _keys(wanted):
        with suppress(ValidationError):
            yield key, ServedFiles.model_validate_json(cache.note_at_hand("served", key) or b"")


def _build(
    cache: Cache, source: Source, wanted: FileSet, on_transfer: OnTransfer, check: Check
) -> ServedFiles:
    key, is_local = _keys(wanted)[0], source.scheme != "hf"
    served = cache.recall("served", key, ServedFiles)
    if served is None and is_local and not original_is_there(wanted):
        # It cannot be converted again, so what an earlier converter made must do.
        served = next((found for _, found in _built_before(cache, wanted)), None)
    if served and (check == "none" or cache.gather(served.blobs, on_transfer, verify=check == "digest")):
        return served
    if served and is_local and not wanted.converted_to:
        _copy_again(cache, wanted, served, on_transfer)
        return served
    if served and is_local and not original_is_there(wanted):
        raise _lost(cache, wanted, served, "its original is gone or has changed")
    if is_local:
        paths = wanted.originals()
    else:
        # Always verified: a wrong byte would go into a new file, whose own digest would vouch for it.
        blobs = _download(cache, source, wanted, on_transfer, verify=True)
        paths = {file.name: cache.path(blob.sha256) for file, blob in zip(wanted.files, blobs, strict=True)}
    what = f"preparing {source.location}"
    with cache.lock(key, Meter(what, None, on_transfer).beat):
        served = cache.recall("served", key, ServedFiles)
        if served is None or not all(map(cache.has, served.blobs)):
            served = _run_child(cache, wanted, paths, key, what, on_transfer)
            if not is_local:
                # Pruning takes whatever else was copied or converted for an only copy.
                cache.remember("converted", key, served)
            cache.remember("served", key, served)
    return served


def _run_child(
    cache: Cache, wanted: FileSet, paths: dict[str, Path], key: str, what: str, on_transfer: OnTransfer
) -> ServedFiles:
    size, written = wanted.converted_size or sum(file.size for file in wanted.files), 0

    def tell(transfer: Transfer) -> None:
        nonlocal written
        written = transfer.done
        on_transfer(transfer)

    scratch = cache.folder("partial") / key
    request = {
        "do": "build",
        "cache": str(cache.root),
        "files": wanted.model_dump(),
        "paths": {name: str(path) for name, path in paths.items()},
        "scratch": str(scratch),
    }
    try:
        with cache.space.book({key: lambda: max(size - written, 0)}, what):
            return ServedFiles.model_validate(child.run(CHILD, request, what, tell))
    finally:
        with explained(cache.root):
            scratch.unlink(missing_ok=True)


def _copy_again(cache: Cache, wanted: FileSet, served: ServedFiles, on_transfer: OnTransfer) -> None:
    """The digests are known, so an original that was put back serves whatever its modification time."""
    paths = wanted.originals()
    for file, blob in zip(wanted.files, served.blobs, strict=True):
        path = paths[file.name]
        try:
            cache.write(blob, partial(_read_original, path), on_transfer)
        except (WrongDigest, EndedEarly):
            cache.partial_path(blob.sha256).unlink(missing_ok=True)
            cause = f"{path} is no longer the same (to serve it as it is, `touch` it and apply again)"
            raise _lost(cache, wanted, served, cause) from None
        except (NotFound, BadInput) as error:
            raise _lost(cache, wanted, served, str(error)) from None


def _read_original(path: Path, offset: int) -> Iterator[bytes]:
    with os.fdopen(open_regular(path), "rb") as file, explained(path):
        file.seek(offset)
        while chunk := file.read(CHUNK):
            yield chunk


def _lost(cache: Cache, wanted: FileSet, served: ServedFiles, cause: str) -> Lost:
    words = (
        f"the server's copy of {wanted.source} is damaged or missing, and {cause}. Put the original back and "
        "apply the model again. If a connected node has a sound copy, the server gets it from there by itself"
    )
    return Lost(words, wanted.source, [blob for blob in served.blobs if not cache.has(blob)])


def _hub_blobs(wanted: FileSet) -> list[Blob]:
    return [Blob(name=wanted.blob_name(f), size=f.size, sha256=f.sha256 or "") for f in wanted.files]


def _download(
    cache: Cache, source: Source, wanted: FileSet, on_transfer: OnTransfer, *, verify: bool
) -> list[Blob]:
    blobs = _hub_blobs(wanted)
    if verify:
        cache.verify(blobs, on_transfer)
    if not all(map(cache.has, blobs)):
        with Hub(source.location, source.revision) as hub:
            files = [(blob, hub.url(file.name)) for blob, file in zip(blobs, wanted.files, strict=True)]
            web.download(
                cache, hub.client, source.location, files, on_transfer, hub.raise_for_status, verify=False
            )
    return blobs


def _shared(source: Source, wanted: FileSet) -> ServedFiles:
    if not wanted.files:
        return ServedFiles(entry=source.location)
    paths = wanted.originals()
    for file in wanted.files:
        # The nodes may see it when the server no longer does, and each checks for itself.
        with suppress(OSError):
            status = paths[file.name].stat()
            if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
                raise changed(paths[file.name])
    if wanted.format == "safetensors":
        return ServedFiles(entry=source.location, shared_files={f.name: f.size for f in wanted.files})
    return ServedFiles(entry=str(paths[wanted.files[0].name]))
