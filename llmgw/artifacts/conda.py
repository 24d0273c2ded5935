"""Programs from conda-forge: solved once, kept as blobs, installed with no network."""

import os
import re
from contextlib import suppress
from pathlib import Path

from llmgw.artifacts import child
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.progress import Meter
from llmgw.proto.base import Message
from llmgw.proto.files import CondaLock, OnTransfer
from llmgw.util.errors import BadInput, NotFound, Refused, Unavailable
from llmgw.util.files import exclusive, explained, remove, write_atomic

DEFAULT_GLIBC = "2.28"
CHANNEL = "conda-forge"

MACHINES = {"linux-64": "x86_64", "linux-aarch64": "aarch64"}
"""Each platform, and the name that `uname` and wheels have for it."""
DEBIAN_ARCHITECTURES = {"linux-64": "amd64", "linux-aarch64": "arm64"}
"""Go has the same names."""
_PLATFORMS = {machine: platform for platform, machine in MACHINES.items()}
_CHILD = "llmgw.artifacts.conda_child"
_MARK = ".llmgw-installed"


class _Solved(Message):
    """The cache's note of the package sets that one list of specs was solved to."""

    locks: list[tuple[str, CondaLock]] = []  # noqa: RUF012 - pydantic copies it
    """Each with the glibc that it was solved for. The first that fits is used, so an answer never changes."""


def host_platform() -> str:
    system = os.uname()
    if system.sysname != "Linux" or system.machine not in _PLATFORMS:
        raise Refused(f"llmgw runs on Linux on x86_64 or aarch64, not {system.sysname} on {system.machine}")
    return _PLATFORMS[system.machine]


def check_platform(platform: str) -> None:
    if platform not in MACHINES:
        raise BadInput(f"{platform!r} is not a platform; use {' or '.join(MACHINES)}")


def _version(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6}){0,3}", text):
        raise BadInput(f"{text[:40]!r} is not a version such as 2.28")
    return tuple(map(int, text.split(".")))


def _title(specs: list[str]) -> str:
    return ", ".join(re.split(r"[\s=<>]", spec)[0] for spec in specs)


def solve(
    cache: Cache,
    specs: list[str],
    platform: str,
    on_transfer: OnTransfer,
    *,
    glibc: str = DEFAULT_GLIBC,
    cuda: str | None = None,
) -> CondaLock:
    """The packages that `specs` need. It downloads only the index."""
    check_platform(platform)
    key, has_glibc = key_of(sorted(specs), platform, cuda), _version(glibc)

    def solved() -> _Solved:
        return cache.recall("conda", key, _Solved) or _Solved()

    def known() -> CondaLock | None:
        return next((lock for needs, lock in solved().locks if _version(needs) <= has_glibc), None)

    if (lock := known()) is None:
        with cache.lock(key, Meter(f"solving {_title(specs)}", None, on_transfer).beat):
            if (lock := known()) is None:
                needs, lock = _solve(cache, specs, platform, glibc, cuda, on_transfer)
                cache.remember("conda", key, _Solved(locks=[*solved().locks, (needs, lock)]))
    return lock


def fetch(
    cache: Cache,
    specs: list[str],
    platform: str,
    on_transfer: OnTransfer,
    *,
    glibc: str = DEFAULT_GLIBC,
    cuda: str | None = None,
) -> CondaLock:
    """The packages that `specs` need, each of them in the cache."""
    lock = solve(cache, specs, platform, on_transfer, glibc=glibc, cuda=cuda)
    if cache.verify([package.blob for package in lock.packages], on_transfer):
        from llmgw.artifacts import web  # Here, so that an agent never loads httpx.

        address = child.run(_CHILD, {"do": "locate", "channel": CHANNEL}, _title(specs), on_transfer)
        files = [(p.blob, f"{address}/{p.record['subdir']}/{p.blob.name}") for p in lock.packages]
        with web.new_client() as client:
            web.download(cache, client, _title(specs), files, on_transfer, verify=False)
    return lock


def _solve(
    cache: Cache, specs: list[str], platform: str, glibc: str, cuda: str | None, on_transfer: OnTransfer
) -> tuple[str, CondaLock]:
    if cuda is not None:
        _version(cuda)

    def solve_for(version: str) -> tuple[str, CondaLock]:
        request = {"do": "solve", "channel": CHANNEL, "specs": specs, "platform": platform}
        system = {"glibc": version, "cuda": cuda, "repodata": str(cache.folder("repodata"))}
        answer = child.run(_CHILD, request | system, f"solving {_title(specs)}", on_transfer)
        return version, CondaLock.model_validate(answer)

    if _version(glibc) > _version(DEFAULT_GLIBC):
        # One package set then serves the whole fleet, whichever node asks first.
        with suppress(NotFound):
            return solve_for(DEFAULT_GLIBC)
    return solve_for(glibc)


def _mark_of(prefix: Path, contents: object) -> str:
    # Installing writes the prefix's path into some files, so a prefix that was moved is installed again.
    return key_of(str(prefix), contents)


def _marked(prefix: Path, mark: str) -> bool:
    with explained(prefix), suppress(FileNotFoundError):
        return (prefix / _MARK).read_bytes() == mark.encode()
    return False


def install(cache: Cache, lock: CondaLock, prefix: Path, on_transfer: OnTransfer) -> None:
    """Makes `prefix` hold the lock's packages, from the blobs in the cache."""
    prefix = prefix.absolute()
    _install(cache, lock, prefix, _mark_of(prefix, _digests(lock)), on_transfer)


def installed(lock: CondaLock, prefix: Path) -> bool:
    return _marked(prefix, _mark_of(prefix.absolute(), _digests(lock)))


def _digests(lock: CondaLock) -> list[str]:
    return sorted(package.blob.sha256 for package in lock.packages)


def _install(cache: Cache, lock: CondaLock, prefix: Path, mark: str, on_transfer: OnTransfer) -> None:
    if _marked(prefix, mark):
        return
    what = f"installing {prefix.name}"
    with exclusive(prefix.with_name(f".{prefix.name}.lock"), Meter(what, None, on_transfer).beat):
        if _marked(prefix, mark):
            return
        if missing := [package.blob.name for package in lock.packages if not cache.has(package.blob)]:
            raise Unavailable(f"{missing[0]} is not in the cache {cache.root}; fetch it before installing")
        with explained(prefix):
            _clear(prefix)
        request = {"do": "install", "lock": lock.model_dump(), "cache": str(cache.root)}
        child.run(_CHILD, request | {"prefix": str(prefix)}, what, on_transfer)
        with explained(prefix):
            write_atomic(prefix / _MARK, mark, 0o644)


def _clear(prefix: Path) -> None:
    """Empties an earlier install. A blank mark stays throughout: it says "ours, and not whole"."""
    prefix.mkdir(exist_ok=True)
    found = [entry for entry in prefix.iterdir() if not entry.name.startswith(_MARK)]
    if found and not (prefix / _MARK).exists():
        raise Refused(f"{prefix} holds files that llmgw did not install; move them away")
    (prefix / _MARK).write_bytes(b"")
    for entry in found:
        remove(entry)


def tool(cache: Cache, specs: list[str], on_transfer: OnTransfer) -> Path:
    """A prefix inside the cache that holds `specs`, for this machine."""
    platform = host_platform()
    name = re.sub(r"[^\w.-]+", "-", _title(specs[:1]))
    # Clusters that mount one cache at different paths each get a prefix, or they would undo each other's.
    prefix = cache.root / "tools" / f"{name}-{key_of(sorted(specs), platform, str(cache.root))[:12]}"
    mark = _mark_of(prefix, sorted(specs))
    if not _marked(prefix, mark):
        _install(cache, fetch(cache, specs, platform, on_transfer), prefix, mark, on_transfer)
    return prefix
