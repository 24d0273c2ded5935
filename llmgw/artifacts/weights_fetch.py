"""Brings one set of pinned files into the cache, by downloading, copying or converting them."""

from contextlib import suppress
from pathlib import Path

from llmgw.artifacts import child, web
from llmgw.artifacts.cache import Cache, explained, key_of
from llmgw.artifacts.hub import Hub
from llmgw.artifacts.layout import FileSet
from llmgw.artifacts.pins import CHILD, parse
from llmgw.artifacts.progress import Meter
from llmgw.artifacts.tree import changed
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.weights import ServedFiles, Source

# Raise it when the converter's output changes, so that models are converted again.
_CONVERTER_VERSION = 1


def fetch(cache: Cache, wanted: FileSet, on_transfer: OnTransfer) -> ServedFiles:
    source = parse(wanted.source)
    if source.scheme == "shared" and not wanted.converted_to:
        return _shared(source, wanted)
    if source.scheme == "hf" and not wanted.converted_to:
        blobs = _download(cache, source, wanted, on_transfer)
    else:
        blobs = _build(cache, source, wanted, on_transfer).blobs
    if wanted.format == "gguf" or wanted.converted_to:
        return ServedFiles(entry=blobs[0].name, blobs=blobs)
    places = {wanted.blob_name(file): wanted.place(file) for file in wanted.files}
    return ServedFiles(entry=".", blobs=blobs, places={b: place for b, place in places.items() if b != place})


def _build(cache: Cache, source: Source, wanted: FileSet, on_transfer: OnTransfer) -> ServedFiles:
    # Files from the Hub are known by their digests, so a commit that changes only the README costs nothing.
    place = None if source.scheme == "hf" else source.location
    files = [(file.name, file.size, file.sha256, file.mtime_ns) for file in wanted.files]
    conversion = wanted.converted_to and (wanted.converted_to, _CONVERTER_VERSION)
    key = key_of(place, files, (conversion, wanted.base_head_size) if wanted.base_head_size else conversion)

    def built() -> ServedFiles | None:
        served = cache.recall("served", key, ServedFiles)
        return served if served and cache.gather(served.blobs, on_transfer) else None

    if served := built():
        return served
    if source.scheme == "hf":
        blobs = _download(cache, source, wanted, on_transfer)
        paths = {file.name: cache.path(blob.sha256) for file, blob in zip(wanted.files, blobs, strict=True)}
    else:
        paths = _local_paths(source, wanted)
    what = f"preparing {source.location}"
    with cache.lock(key, Meter(what, None, on_transfer).beat):
        if served := built():
            return served
        scratch = cache.folder("partial") / key
        request = {
            "do": "build",
            "cache": str(cache.root),
            "files": wanted.model_dump(),
            "paths": {name: str(path) for name, path in paths.items()},
            "scratch": str(scratch),
        }
        try:
            served = ServedFiles.model_validate(child.run(CHILD, request, what, on_transfer))
        finally:
            with explained(cache.root):
                scratch.unlink(missing_ok=True)
        cache.remember("served", key, served)
    return served


def _download(cache: Cache, source: Source, wanted: FileSet, on_transfer: OnTransfer) -> list[Blob]:
    blobs = [Blob(name=wanted.blob_name(f), size=f.size, sha256=f.sha256 or "") for f in wanted.files]
    if not all(map(cache.has, blobs)):
        with Hub(source.location, source.revision) as hub:
            files = [(blob, hub.url(file.name)) for blob, file in zip(blobs, wanted.files, strict=True)]
            web.download(cache, hub.client, source.location, files, on_transfer, hub.judge)
    return blobs


def _local_paths(source: Source, wanted: FileSet) -> dict[str, Path]:
    path = Path(source.location)
    folder = path.parent if wanted.named_file == path.name and not path.is_dir() else path
    return {file.name: folder / file.name for file in wanted.files}


def _shared(source: Source, wanted: FileSet) -> ServedFiles:
    if not wanted.files:
        return ServedFiles(entry=source.location)
    paths = _local_paths(source, wanted)
    for file in wanted.files:
        # The nodes may see it when the server no longer does, and each checks for itself.
        with suppress(OSError):
            status = paths[file.name].stat()
            if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
                raise changed(paths[file.name])
    if wanted.format == "safetensors":
        return ServedFiles(entry=source.location, shared_files={f.name: f.size for f in wanted.files})
    return ServedFiles(entry=str(paths[wanted.files[0].name]))
