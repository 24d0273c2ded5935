"""Python package sets: resolved once with uv for a node's platform, and kept as blobs."""

import re
import zipfile
import zlib
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cache as once
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx
from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from llmgw.artifacts import child, web, wheels
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.conda import MACHINES
from llmgw.artifacts.progress import Meter, read_ahead, with_heartbeats
from llmgw.engines.cuda import numbers
from llmgw.proto.base import Message
from llmgw.proto.files import Blob, OnTransfer
from llmgw.util.errors import NotFound, Refused, Unavailable

_UV_GLIBCS = (17, 28, *range(31, 41))
"""The minor versions that uv can resolve for."""
_OLD_TAGS = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Requirements:
    """Says which Python packages to resolve, for which platform and from which indexes."""

    title: str
    requirements: list[str]
    platform: str
    index: str | None = None
    """None leaves it to uv's and pip's variables."""
    prereleases: bool = False
    tied: list[str] = field(default_factory=list)
    """Packages that come from the index `tied_to`, as no others do."""
    tied_to: str | None = None
    given: Blob | None = None
    """A wheel in the cache that is part of the set, with all that it needs."""

    @property
    def key(self) -> str:
        indexes = {
            name: web.shown(url, name) for name in ("index", "tied_to") if (url := getattr(self, name))
        }
        return key_of(asdict(self) | indexes | {"given": self.given and self.given.sha256})


class ListedWheel(Message):
    """A wheel as its index describes it. Not every index gives sizes and digests."""

    name: str
    url: str
    size: int | None = None
    sha256: str | None = None


class _Resolved(Message):
    """The cache's note of the sets of wheels that one `Requirements` was resolved to."""

    sets: list[list[ListedWheel]] = []  # noqa: RUF012 - pydantic copies it
    """The first that a machine can run is used, so its answer never changes."""


@once
def _ranks(platform: str, glibc: str) -> dict[tags.Tag, int]:
    machine, names = MACHINES[platform], []
    for minor in range(numbers(glibc)[1], 4, -1):
        names += [f"manylinux_2_{minor}", *([_OLD_TAGS[minor]] if minor in _OLD_TAGS else [])]
    platforms = [f"{name}_{machine}" for name in (*names, "linux")]
    every = [
        *tags.cpython_tags((3, 12), ["cp312"], platforms),
        *tags.compatible_tags((3, 12), "cp312", platforms),
    ]
    return {tag: rank for rank, tag in enumerate(every)}


def best(names: list[str], platform: str, glibc: str) -> str | None:
    """The wheel that Python 3.12 on such a machine would take."""
    ranks = _ranks(platform, glibc)
    found: list[tuple[int, str]] = []
    for name in names:
        try:
            found += [(ranks[tag], name) for tag in parse_wheel_filename(name)[3] if tag in ranks]
        except InvalidWheelFilename:
            continue
    return min(found)[1] if found else None


def resolve(cache: Cache, needs: Requirements, glibc: str, on_transfer: OnTransfer) -> list[ListedWheel]:
    """Downloads only metadata. Raises `NotFound` if no set of wheels will do."""

    def resolved() -> list[list[ListedWheel]]:
        return (cache.recall("wheels", needs.key, _Resolved) or _Resolved()).sets

    def known() -> list[ListedWheel] | None:
        fitting = (s for s in resolved() if all(best([wheel.name], needs.platform, glibc) for wheel in s))
        return next(fitting, None)

    if (listed := known()) is None:
        with cache.lock(needs.key, Meter(f"resolving {needs.title}", None, on_transfer).beat):
            if (listed := known()) is None:
                listed = _ask_uv(cache, needs, glibc, on_transfer)
                cache.remember("wheels", needs.key, _Resolved(sets=[*resolved(), listed]))
    return listed


def _ask_uv(cache: Cache, needs: Requirements, glibc: str, on_transfer: OnTransfer) -> list[ListedWheel]:
    minor = max((each for each in _UV_GLIBCS if each <= numbers(glibc)[1]), default=_UV_GLIBCS[0])
    request = asdict(needs) | {"do": "resolve", "cache": str(cache.root), "given": None}
    request["platform"] = f"{MACHINES[needs.platform]}-manylinux_2_{minor}"
    if needs.given:
        # uv reads a wheel's tags from its name, which a blob lacks.
        link = cache.folder("named", needs.given.sha256) / needs.given.name
        link.unlink(missing_ok=True)
        link.symlink_to(cache.path(needs.given.sha256))
        request["requirements"] = [
            f"{needs.given.name.partition('-')[0]} @ {link.as_uri()}",
            *needs.requirements,
        ]
    packages = child.run(wheels.CHILD, request, f"resolving {needs.title}", on_transfer)
    return [
        _pick(each, needs.platform, glibc) for each in packages if not (needs.given and "archive" in each)
    ]


def _pick(package: dict[str, Any], platform: str, glibc: str) -> ListedWheel:
    files = {
        unquote(httpx.URL(each["url"]).path.rpartition("/")[2]): each
        for each in package.get("wheels", [])
        if re.match(r"https?://", each.get("url", ""))
    }
    if (name := best(list(files), platform, glibc)) is None:
        raise Refused(f"no http:// or https:// index has a wheel of {package['name']} for {platform}")
    file = files[name]
    url = str(httpx.URL(file["url"]).copy_with(userinfo=b"", fragment=None))
    return ListedWheel(name=name, url=url, size=file.get("size"), sha256=file.get("hashes", {}).get("sha256"))


class _IndexAuth(httpx.Auth):
    """Gives an index's password to that index alone. Cached addresses hold none."""

    def __init__(self, indexes: list[str]) -> None:
        self._indexes = [url for url in map(httpx.URL, indexes) if url.userinfo]

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response]:
        for index in self._indexes:
            if (index.scheme, index.netloc) == (request.url.scheme, request.url.netloc):
                yield from httpx.BasicAuth(index.username, index.password).auth_flow(request)
                return
        yield request


def fetch(
    cache: Cache, needs: Requirements, listed: list[ListedWheel], on_transfer: OnTransfer
) -> list[Blob]:
    """Brings a resolved set into the cache."""
    env = child.uv_environment()
    names = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL")
    words = " ".join([needs.index or "", needs.tied_to or "", *(env.get(name, "") for name in names)])
    with web.new_client() as client:
        client.auth = _IndexAuth(re.findall(r"https?://\S+", words))
        try:
            files = [(describe(cache, client, wheel, on_transfer), wheel.url) for wheel in listed]
            web.download(cache, client, needs.title, files, on_transfer)
        except NotFound as error:
            cache.remember("wheels", needs.key, _Resolved())
            raise Refused(f"{error}; the next attempt resolves {needs.title} afresh") from None
    return [blob for blob, _ in files] + ([needs.given] if needs.given else [])


def describe(cache: Cache, client: httpx.Client, file: ListedWheel, on_transfer: OnTransfer) -> Blob:
    """Learns what the listing left out. A file with no digest is downloaded, and held to its digest since."""
    if file.size is not None and file.sha256:
        return Blob(name=file.name, size=file.size, sha256=file.sha256)
    key, meter = key_of(file.url, file.sha256), Meter(file.name, file.size, on_transfer)

    def size() -> int:
        return web.length_of(client, file.url, file.name)

    with cache.lock(key, meter.beat):
        if (blob := cache.recall("pins", key, Blob)) is None:
            total = with_heartbeats(size, meter.beat) if file.size is None else file.size
            if file.sha256:
                blob = Blob(name=file.name, size=total, sha256=file.sha256)
            else:
                blob = _first_download(cache, client, file, key, total, on_transfer)
            cache.remember("pins", key, blob)
    return blob


def _first_download(
    cache: Cache, client: httpx.Client, file: ListedWheel, key: str, total: int, on_transfer: OnTransfer
) -> Blob:
    partial = cache.folder("partial") / key
    with partial.open("ab") as out:
        start = out.tell()
        meter = Meter(file.name, total, on_transfer, start)
        cache.space.need(total - start, file.name)
        wrote = cache.space.watch(file.name)
        if start < total:
            chunks = read_ahead(lambda: web.read_range(client, file.url, file.name, None, start), meter.beat)
            with closing(chunks):
                for chunk in chunks:
                    meter.add(out.write(chunk))
                    wrote(len(chunk))
                    if meter.done > total:
                        break
    if meter.done < total:
        raise Unavailable(f"{file.name} ended after {meter.done} of {total} bytes")
    # With no digest to tell, the archive's own checksums keep a damaged file from being pinned for ever.
    if meter.done > total or not with_heartbeats(lambda: _sound(partial), meter.beat):
        partial.unlink()
        raise Unavailable(f"{file.name} arrived damaged and was discarded")
    return cache.adopt(partial, file.name, meter.beat)


def _sound(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False
