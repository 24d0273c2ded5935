"""The node bundle: this llmgw with a Python of its own, as one archive for machines that have only glibc.

It is two gzip streams end to end, which tar reads as one. The base holds Python and the dependencies and
seldom changes; the rest holds llmgw's own files. So an edit to llmgw costs a copy, not a new compression.
"""

import shutil
from contextlib import suppress

from pydantic import Field

from llmgw import __version__
from llmgw.artifacts import bundle_source, child, conda
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.proto.base import Message
from llmgw.proto.files import Blob, OnTransfer
from llmgw.util.files import explained

# Wheels expect the C++ library of the system, and a bare one need not have it.
PYTHON = ["python 3.12.*", "libstdcxx"]
KEPT = 4
"""Bundles kept for each platform. More than one, since an older llmgw may be about to send its own."""

_CHILD = "llmgw.artifacts.bundle_child"
# Raise it when the base's contents change, so that bases are built again.
_BASE_VERSION = 1
_BUILD_ROOM = 1536 * 2**20


class Bundle(Message):
    """Describes the archive that installs one release of llmgw on a node."""

    blob: Blob
    release: str = Field(pattern=r"^[0-9A-Za-z][0-9A-Za-z.+_-]{0,99}$")
    """The version and a digest of the contents."""
    unpacked_size: int = Field(ge=0)


class _Base(Message):
    """Describes the part of a bundle that holds Python and the dependencies."""

    key: str
    blob: Blob
    unpacked_size: int


class _Entry(Message):
    """Records one build: which source and which base gave which bundle."""

    source: str
    base: _Base
    bundle: Bundle | None = None
    """None while the base is all that has been built."""


class _Built(Message):
    """The cache's note of the last builds for one platform."""

    entries: list[_Entry] = Field(default_factory=list)
    """The newest first."""


def release_of(sha256: str) -> str:
    return f"{__version__}-{sha256[:12]}"


def archive_name(release: str, platform: str) -> str:
    return f"llmgw-{release}-{platform}.tar.gz"


def build(cache: Cache, platform: str, on_transfer: OnTransfer) -> Bundle:
    conda.check_platform(platform)
    beat = Meter(f"building the bundle for {platform}", None, on_transfer).beat
    needs = with_heartbeats(bundle_source.dependencies, beat)
    base_key, source = key_of(_BASE_VERSION, PYTHON, needs), bundle_source.digest()

    def known() -> Bundle | None:
        for entry in _entries(cache, platform):
            if (entry.base.key, entry.source) == (base_key, source) and entry.bundle:
                return entry.bundle if cache.gather([entry.bundle.blob], on_transfer) else None
        return None

    if bundle := known():
        return bundle
    with cache.lock(f"bundle-{platform}", beat):
        if bundle := known():
            return bundle
        # Bytecode is the same on every architecture, so this machine's Python compiles for all.
        python = conda.tool(cache, PYTHON, on_transfer) / "bin" / "python"
        work = cache.root / "building" / platform
        shutil.rmtree(work, ignore_errors=True)
        request = {"cache": str(cache.root), "platform": platform, "python": str(python)}
        request["work"] = str(cache.folder("building", platform))
        try:
            bases = (entry.base for entry in _entries(cache, platform) if entry.base.key == base_key)
            if not (base := next((b for b in bases if cache.gather([b.blob], on_transfer)), None)):
                cache.space.need(_BUILD_ROOM, "building the bundle")
                lock = conda.fetch(cache, PYTHON, platform, on_transfer)
                conda.install(cache, lock, work / "python", on_transfer)
                what = f"gathering the bundle's packages for {platform}"
                made = child.run(_CHILD, request | {"do": "base", **needs}, what, on_transfer)
                base = _Base(key=base_key, **made)
                _record(cache, platform, _Entry(source=source, base=base))
            cache.space.need(base.blob.size, "the bundle")
            what = f"packing the bundle for {platform}"
            made = child.run(_CHILD, request | {"do": "whole", "base": base.blob.sha256}, what, on_transfer)
        finally:
            shutil.rmtree(work, ignore_errors=True)
        release = release_of(made["blob"]["sha256"])
        bundle = Bundle(
            blob=Blob(**made["blob"] | {"name": archive_name(release, platform)}),
            release=release,
            unpacked_size=base.unpacked_size + made["unpacked_size"],
        )
        # Under the digest of what was packed: a checkout can be edited while this runs.
        _record(cache, platform, _Entry(source=made["source"], base=base, bundle=bundle))
        return bundle


def _entries(cache: Cache, platform: str) -> list[_Entry]:
    """Every server's, so that all give their nodes the same bundle, and thereby the same release."""
    found: dict[tuple[str, str], _Entry] = {}
    for built in cache.recall_all("bundles", platform, _Built):
        for entry in built.entries:
            if not found.setdefault(key := (entry.base.key, entry.source), entry).bundle:
                found[key] = entry
    return list(found.values())


def _record(cache: Cache, platform: str, new: _Entry) -> None:
    """Notes a build, and deletes what only the builds before the last few used."""

    def blobs(entries: list[_Entry]) -> set[str]:
        return {part.blob.sha256 for entry in entries for part in (entry.base, entry.bundle) if part}

    before = _entries(cache, platform)
    others = [e for e in before if e.bundle and (e.base.key, e.source) != (new.base.key, new.source)]
    kept = [new, *others][:KEPT]
    for sha256 in blobs(before) - blobs(kept):
        with explained(cache.root), suppress(FileNotFoundError):
            cache.path(sha256).unlink()
    cache.remember("bundles", platform, _Built(entries=kept))
