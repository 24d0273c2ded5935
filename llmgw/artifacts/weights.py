"""From a model's source to the files that nodes load. Runs on the server."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llmgw.artifacts import child, web
from llmgw.artifacts.cache import Cache, explained, key_of
from llmgw.artifacts.hub import COMMIT, Hub
from llmgw.artifacts.layout import blob_name
from llmgw.artifacts.progress import Meter, patiently
from llmgw.artifacts.tree import changed
from llmgw.proto.errors import BadInput, Refused, Unavailable
from llmgw.proto.files import Blob, OnTransfer
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Adapter, ServedWeights, Source, Weights

PIN_SECONDS = 120.0
FALL_BACK_SECONDS = 3.0
"""How long the Hub may take to name a branch's commit, when the cache has an earlier answer."""

_CHILD = "llmgw.artifacts.weights_child"
# Raise it when the converter's output changes, so that models are converted again.
_CONVERTER_VERSION = 1
# Raise it when a pin says more than it did, so that sources are read again.
_PIN_VERSION = 2


def _parse(text: str) -> Source:
    try:
        return Source.parse(text)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _within(seconds: float, what: str) -> Callable[..., None]:
    deadline = time.monotonic() + seconds

    def check(*_: object) -> None:
        if time.monotonic() > deadline:
            raise Unavailable(f"{what} did not answer within {seconds:g} s; check the network and try again")

    return check


def _examine(cache: Cache, source: str) -> Weights:
    request = {"do": "examine", "cache": str(cache.root), "source": source}
    return Weights.model_validate(
        child.run(_CHILD, request, f"reading {source}", _within(PIN_SECONDS, source))
    )


def pin(cache: Cache, source: str) -> Weights:
    """Fixes which bytes `source` means, and refuses it if it cannot be served. Downloads no weights."""
    scheme, repository, revision, quant = _parse(source)
    if scheme != "hf":
        return _examine(cache, source)
    quant = quant.upper() if quant else None

    def key(at: str | None) -> str:
        return key_of(repository, at or "main", quant, _PIN_VERSION)

    last = cache.recall("pins", key(revision), Weights)
    offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    if last and (offline or COMMIT.fullmatch(revision or "")):
        return last
    if offline:
        raise Refused(
            f"{source} is not in the cache and HF_HUB_OFFLINE is set; unset it, or `llmgw prefetch`"
        )
    with Hub(repository, revision) as hub:
        try:
            commit = patiently(hub.commit, _within(FALL_BACK_SECONDS if last else PIN_SECONDS, "the Hub"))
        except Refused:
            if last and not hub.answered:
                return last
            raise
    weights = cache.recall("pins", key(commit), Weights)
    if weights is None:
        weights = _examine(cache, f"hf:{repository}@{commit}" + (f":{quant}" if quant else ""))
        cache.remember("pins", key(commit), weights)
    cache.remember("pins", key(revision), weights)
    return weights


def pin_model(cache: Cache, spec: ModelSpec) -> Weights:
    """Pins a model's source and its adapters."""
    assert spec.source is not None, "only a model with a source has weights"
    weights = pin(cache, spec.source)
    adapters = {}
    for name, source in spec.adapters.items():
        request = {"do": "examine_adapter", "cache": str(cache.root), "source": source}
        found = child.run(_CHILD, request, f"reading {source}", _within(PIN_SECONDS, source))
        adapters[name] = Adapter.model_validate(found)
    return weights.model_copy(update={"task": spec.task or weights.task, "adapters": adapters})


def prepare(
    cache: Cache, weights: Weights, on_transfer: OnTransfer, engine: str = "llamacpp"
) -> ServedWeights:
    """Brings the pinned files into the cache: as GGUF for llama.cpp, and as they are for the others."""
    if engine == "llamacpp":
        if weights.unconvertible:
            raise Refused(weights.unconvertible)
        return _prepare(cache, weights, on_transfer)
    if weights.format == "gguf":
        raise Refused(f"{weights.source} is GGUF, which llmgw serves only with llama.cpp")
    served = _prepare(cache, weights.model_copy(update={"converted_to": None}), on_transfer)
    if served.shared_files:
        return served
    places = {blob_name(weights, file.name): file.name for file in weights.files if "/" in file.name}
    return ServedWeights(entry=".", blobs=served.blobs, places=places)


def _prepare(cache: Cache, weights: Weights, on_transfer: OnTransfer) -> ServedWeights:
    source = _parse(weights.source)
    if not weights.converted_to and source.scheme == "shared":
        return _shared(source, weights)
    if not weights.converted_to and source.scheme == "hf":
        blobs = _download(cache, source, weights, on_transfer)
        return ServedWeights(entry=blobs[0].name, blobs=blobs)

    # Files from the Hub are known by their digests, so a commit that changes only the README costs nothing.
    place = None if source.scheme == "hf" else source.location
    files = [(file.name, file.size, file.sha256, file.mtime_ns) for file in weights.files]
    key = key_of(place, files, weights.converted_to and (weights.converted_to, _CONVERTER_VERSION))

    def built() -> ServedWeights | None:
        served = cache.recall("served", key, ServedWeights)
        return served if served and cache.gather(served.blobs, on_transfer) else None

    if served := built():
        return served
    if source.scheme == "hf":
        blobs = _download(cache, source, weights, on_transfer)
        paths = {file.name: cache.path(blob.sha256) for file, blob in zip(weights.files, blobs, strict=True)}
    else:
        paths = _local_paths(source, weights)
    what = f"preparing {source.location}"
    with cache.lock(key, Meter(what, None, on_transfer).beat):
        if served := built():
            return served
        scratch = cache.folder("partial") / key
        request = {
            "do": "build",
            "cache": str(cache.root),
            "weights": weights.model_dump(),
            "paths": {name: str(path) for name, path in paths.items()},
            "scratch": str(scratch),
        }
        try:
            served = ServedWeights.model_validate(child.run(_CHILD, request, what, on_transfer))
        finally:
            with explained(cache.root):
                scratch.unlink(missing_ok=True)
        cache.remember("served", key, served)
    return served


def _download(cache: Cache, source: Source, weights: Weights, on_transfer: OnTransfer) -> list[Blob]:
    blobs = [Blob(name=blob_name(weights, f.name), size=f.size, sha256=f.sha256 or "") for f in weights.files]
    if not all(map(cache.has, blobs)):
        with Hub(source.location, source.revision) as hub:
            files = [(blob, hub.url(file.name)) for blob, file in zip(blobs, weights.files, strict=True)]
            web.download(cache, hub.client, source.location, files, on_transfer, hub.judge)
    return blobs


def _local_paths(source: Source, weights: Weights) -> dict[str, Path]:
    path = Path(source.location)
    names_a_file = weights.format == "gguf" and weights.files[0].name == path.name and not path.is_dir()
    return {file.name: (path.parent if names_a_file else path) / file.name for file in weights.files}


def _shared(source: Source, weights: Weights) -> ServedWeights:
    if not weights.files:
        return ServedWeights(entry=source.location)
    paths = _local_paths(source, weights)
    for file in weights.files:
        # The nodes may see it when the server no longer does, and each checks for itself.
        with suppress(OSError):
            status = paths[file.name].stat()
            if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
                raise changed(paths[file.name])
    if weights.format == "safetensors":
        return ServedWeights(entry=source.location, shared_files={f.name: f.size for f in weights.files})
    return ServedWeights(entry=str(paths[weights.files[0].name]))
