"""Files of a GitHub release, from GitHub or from a mirror that keeps its paths."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

import httpx
from pydantic import Field, ValidationError

from llmgw.artifacts import web
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.progress import Meter, with_heartbeats
from llmgw.proto.base import Message
from llmgw.proto.files import Blob, OnTransfer
from llmgw.util.errors import NotFound, Refused, Unavailable

ANSWER_SECONDS = 6.0
"""How long it may take to learn a file's checksum and size. A firewall that drops packets never says no."""
RETRY_AFTER = 300.0
"""How long a server that did not answer is left alone, so that each node does not wait for it again."""

_SUMS = "sha256sums.txt"
_SUMS_LIMIT = 2**20


@dataclass(frozen=True)
class Release:
    """Names one release on GitHub or a mirror, and gives the addresses of its files."""

    base: str
    """`ServerConfig.github`."""
    repository: str
    tag: str

    def url(self, name: str) -> str:
        return f"{self.base.rstrip('/')}/{self.repository}/releases/download/{quote(self.tag)}/{quote(name)}"

    @property
    def api_url(self) -> str:
        """A mirror has the API where GitHub Enterprise Server does."""
        base = self.base.rstrip("/")
        api = "https://api.github.com" if base == "https://github.com" else f"{base}/api/v3"
        return f"{api}/repos/{self.repository}/releases/tags/{quote(self.tag)}"


class Asset(Message):
    """One file of a release, as GitHub's API lists it."""

    name: str
    size: int = Field(ge=0)
    digest: str | None = None
    """GitHub has none for files that were uploaded before it began to keep them."""

    @property
    def sha256(self) -> str | None:
        found = re.fullmatch(r"sha256:([0-9a-f]{64})", self.digest or "")
        return found[1] if found else None


class _Listing(Message):
    """The files of a release, as GitHub's API and the cache's note have them."""

    assets: list[Asset]


def check_base(address: str) -> None:
    web.shown(address, "`github` in the server's configuration")


def assets(cache: Cache, release: Release, on_transfer: OnTransfer) -> list[Asset]:
    """The release's files. The list is kept, since GitHub answers an address only 60 times an hour."""
    key, title = key_of(release.api_url), f"the release {release.tag} of {release.repository}"
    check_base(release.base)
    beat = Meter(title, None, on_transfer).beat

    def raise_for_status(response: httpx.Response) -> None:
        if response.status_code != 404:
            raise Unavailable(
                f"{response.url.netloc.decode()} answered {response.status_code} for {title}; "
                "check the firewall and HTTPS_PROXY, or wait for its rate limit to pass"
            )

    def read() -> bytes:
        with (
            web.new_client() as client,
            web.get(client, release.api_url, title, raise_for_status) as response,
        ):
            return response.read()

    with cache.lock(key, beat):
        if not ((listing := cache.recall("releases", key, _Listing)) and listing.assets):
            try:
                listing = _Listing.model_validate_json(with_heartbeats(read, beat))
            except ValidationError:
                raise Refused(
                    f"the answer for {title} is not GitHub's; check the mirror or proxy that sent it"
                ) from None
            cache.remember("releases", key, listing)
    return listing.assets


def forget_assets(cache: Cache, release: Release) -> None:
    cache.remember("releases", key_of(release.api_url), _Listing(assets=[]))


class _Outage(Message):
    """The cache's note that a server did not answer, so that it is not asked again at once."""

    since: float
    reason: str


def fetch(
    cache: Cache,
    release: Release,
    name: str,
    on_transfer: OnTransfer,
    *,
    sha256: str | None = None,
    retry_now: bool = False,
) -> Blob:
    """The file, checked against `sha256` or else the release's list of checksums.

    `retry_now` asks even a server that has just been silent.
    """
    key, server = key_of(release.url(name), sha256), key_of(release.base.rstrip("/"))

    def known() -> Blob | None:
        blob = cache.recall("github", key, Blob)
        return blob if blob and cache.gather([blob], on_transfer) else None

    if blob := known():
        return blob
    check_base(release.base)
    beat = Meter(name, None, on_transfer).beat
    with cache.lock(key, beat):
        if blob := known():
            return blob
        outage = cache.recall("silent", server, _Outage)
        if outage and not retry_now and 0 <= (age := time.time() - outage.since) < RETRY_AFTER:
            raise Unavailable(f"{outage.reason} (not tried again for {RETRY_AFTER - age:.0f} s)")
        with web.new_client() as client:
            try:
                blob = with_heartbeats(
                    lambda: _describe(client, release, name, sha256), _limit(release, beat)
                )
            except Unavailable as error:
                cache.remember("silent", server, _Outage(since=time.time(), reason=str(error)))
                raise
            if outage:
                cache.remember("silent", server, _Outage(since=0, reason=""))
            web.download(cache, client, name, [(blob, release.url(name))], on_transfer)
        cache.remember("github", key, blob)
        return blob


def _limit(release: Release, beat: Callable[[], None]) -> Callable[[], None]:
    """httpx's timeouts leave out the name lookup, and count for each address again."""
    deadline = time.monotonic() + ANSWER_SECONDS

    def limited() -> None:
        beat()
        if time.monotonic() > deadline:
            raise Unavailable(
                f"{httpx.URL(release.base).netloc.decode()} did not answer within {ANSWER_SECONDS:.0f} s; check "
                "the network and HTTPS_PROXY, or copy in a cache that `llmgw prefetch` filled"
            )

    return limited


def _describe(client: httpx.Client, release: Release, name: str, sha256: str | None) -> Blob:
    title = f"{release.repository} {release.tag}"

    def raise_for_status(response: httpx.Response) -> None:
        host, status = response.url.netloc.decode(), response.status_code
        if status == 404:
            raise NotFound(
                f"{host} has no {response.url.path.rpartition('/')[2]} of {title}; "
                "check `github` in the server's configuration"
            )
        # Public files need no permission, so this is a firewall's way of having no route.
        raise Unavailable(f"{host} answered {status} for {title}; check the firewall and HTTPS_PROXY")

    if sha256 is None:
        listing = b"".join(
            web.read_range(client, release.url(_SUMS), _SUMS, raise_for_status, 0, _SUMS_LIMIT)
        )
        line = re.search(
            rb"^([0-9a-f]{64}) [ *]" + re.escape(name.encode()) + rb"\r?$", listing, re.MULTILINE
        )
        if not line:
            raise Refused(
                f"{_SUMS} of {title} has no checksum for {name}; check the mirror or proxy that sent it"
            )
        sha256 = line[1].decode()
    return Blob(
        name=name, size=web.length_of(client, release.url(name), name, raise_for_status), sha256=sha256
    )
