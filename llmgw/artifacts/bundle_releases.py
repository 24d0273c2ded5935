"""A folder of ready bundles, which may be served over HTTP. A small JSON file describes each."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import httpx
from pydantic import ValidationError

from llmgw import __version__
from llmgw.artifacts import conda, web
from llmgw.artifacts.bundle import Bundle, archive_name, build, release_of
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.artifacts.transfer import EndedEarly, WrongDigest
from llmgw.proto.files import OnTransfer
from llmgw.util.errors import NotFound, Refused, Unavailable
from llmgw.util.files import explained, read_file, write_atomic

_DESCRIPTION_LIMIT = 2**16


def _description(platform: str) -> str:
    return f"llmgw-{__version__}-{platform}.json"


def obtain(cache: Cache, platform: str, releases: str | None, on_transfer: OnTransfer) -> Bundle:
    """The bundle from a folder or URL of releases, or else one built here."""
    if releases is None:
        return build(cache, platform, on_transfer)
    return receive(cache, platform, releases, on_transfer)


def publish(cache: Cache, bundle: Bundle, platform: str, folder: Path) -> None:
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{bundle.blob.name}"
        try:
            shutil.copyfile(cache.path(bundle.blob.sha256), partial)
            partial.chmod(0o644)
            partial.replace(folder / bundle.blob.name)
        finally:
            partial.unlink(missing_ok=True)
        # Last, so that a reader never finds the description of an archive that is not whole.
        write_atomic(folder / _description(platform), bundle.model_dump_json(indent=2) + "\n", 0o644)


def receive(cache: Cache, platform: str, releases: str, on_transfer: OnTransfer) -> Bundle:
    conda.check_platform(platform)
    remote = "://" in releases
    shown = web.shown(releases, "--releases") if remote else releases
    fix = f"write it with `llmgw prefetch --platform {platform} --releases DIR` from llmgw {__version__}"
    try:
        return (_from_url if remote else _from_folder)(cache, platform, releases, on_transfer)
    except NotFound as error:
        raise NotFound(
            f"{shown} has no bundle of llmgw {__version__} for {platform} ({error}); {fix}"
        ) from None
    except _Damaged as error:
        raise Refused(f"the bundle for {platform} in {shown} is damaged: {error}; {fix}") from None


class _Damaged(Exception):
    """A published bundle does not match its description."""


def _parse(content: bytes, platform: str) -> Bundle:
    try:
        bundle = Bundle.model_validate_json(content)
    except ValidationError:
        raise _Damaged(f"{_description(platform)} does not describe a bundle") from None
    name = archive_name(bundle.release, platform)
    if bundle.blob.name != name or bundle.release != release_of(bundle.blob.sha256):
        raise _Damaged(f"{_description(platform)} describes another version or platform")
    return bundle


def _mismatch(bundle: Bundle) -> _Damaged:
    return _Damaged(f"{bundle.blob.name} does not match its published checksum")


def _read(path: Path, offset: int = 0) -> Iterator[bytes]:
    with explained(path):
        if not path.is_file():
            raise NotFound(f"there is no file {path.name}")
    yield from read_file(path, offset)


def _from_folder(cache: Cache, platform: str, releases: str, on_transfer: OnTransfer) -> Bundle:
    folder = Path(releases)
    bundle = _parse(next(_read(folder / _description(platform)), b""), platform)
    try:
        cache.receive(bundle.blob, lambda offset: _read(folder / bundle.blob.name, offset), on_transfer)
    except Unavailable:
        # Reading a file again would give the same bytes.
        raise _mismatch(bundle) from None
    return bundle


def _from_url(cache: Cache, platform: str, releases: str, on_transfer: OnTransfer) -> Bundle:
    base, name, key = releases.rstrip("/"), _description(platform), key_of(releases, platform, __version__)

    def describe(client: httpx.Client) -> bytes:
        return b"".join(web.read_range(client, f"{base}/{name}", name, None, 0, _DESCRIPTION_LIMIT))

    with web.new_client() as client:
        try:
            # Asked each time, because a version can be published again.
            content = with_heartbeats(lambda: describe(client), Meter(name, None, on_transfer).beat)
        except Unavailable:
            if (last := cache.recall("releases", key, Bundle)) and cache.gather([last.blob], on_transfer):
                return last
            raise
        bundle = _parse(content, platform)
        files = [(bundle.blob, f"{base}/{quote(bundle.blob.name)}")]
        try:
            web.download(cache, client, bundle.blob.name, files, on_transfer)
        except (WrongDigest, EndedEarly):
            raise _mismatch(bundle) from None
    cache.remember("releases", key, bundle)
    return bundle
