"""HTTP downloads from outside the cluster. These, and only these, follow the proxy variables."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import httpx

from llmgw import __version__
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.progress import in_parallel
from llmgw.proto.files import Blob, OnTransfer
from llmgw.util.errors import BadInput, NotFound, Refused, Unavailable

_ATTEMPTS = 3

RaiseForStatus = Callable[[httpx.Response], None]
"""Raises a better error than the general one for an answer that is not a success."""


class Unreachable(Unavailable):
    """No connection could be made, as at a site with no internet."""


def shown(address: str, setting: str) -> str:
    """Checks a base address that an operator gave, and returns it without its password."""
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(address)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16 and not url.query:
            return str(url.copy_with(userinfo=b""))
    raise BadInput(f"{setting} must be an address that starts with https:// or http://, with no query")


def new_client(headers: dict[str, str] | None = None) -> httpx.Client:
    """httpx drops `Authorization` when a redirect leads to another origin."""
    try:
        return httpx.Client(
            follow_redirects=True,
            timeout=httpx.Timeout(120, connect=10),
            # Offsets count the file's own bytes, so they must arrive unencoded.
            headers={"User-Agent": f"llmgw/{__version__}", "Accept-Encoding": "identity", **(headers or {})},
        )
    except (ValueError, ImportError, OSError, httpx.InvalidURL) as error:
        # The error's text can hold a proxy's password.
        raise BadInput(
            f"cannot set up downloads ({type(error).__name__}); check that HTTPS_PROXY, HTTP_PROXY and "
            "ALL_PROXY are http:// or https:// addresses, and that SSL_CERT_FILE names a file"
        ) from None


@contextmanager
def get(
    client: httpx.Client,
    url: str,
    what: str,
    raise_for_status: RaiseForStatus | None = None,
    headers: dict[str, str] | None = None,
) -> Iterator[httpx.Response]:
    """A successful answer, its body not yet read."""
    host, response = httpx.URL(url).netloc.decode(), None
    try:
        with client.stream("GET", url, headers=headers) as response:
            status = response.status_code
            if status in (408, 429) or status >= 500:
                raise Unavailable(f"{host} answered {status} for {what}; try again later")
            if not response.is_success:
                if raise_for_status:
                    raise_for_status(response)
                raise (NotFound if status == 404 else Refused)(f"{host} answered {status} for {what}")
            yield response
    except httpx.HTTPError as error:
        # A firewall or a proxy may take the connection and then hang up. A server that is only slow does not.
        slow = isinstance(error, httpx.TimeoutException) and not isinstance(error, httpx.ConnectTimeout)
        no_way = response is None and isinstance(error, httpx.TransportError) and not slow
        raise (Unreachable if no_way else Unavailable)(
            f"cannot get {what} from {host}: {str(error) or type(error).__name__}; check the network and "
            "HTTPS_PROXY, or copy in a cache that `llmgw prefetch` filled"
        ) from error


def length_of(
    client: httpx.Client, url: str, what: str, raise_for_status: RaiseForStatus | None = None
) -> int:
    """A file's size, from the headers of its download."""
    with get(client, url, what, raise_for_status) as response:
        length = response.headers.get("Content-Length", "")
    if not length.isdecimal():
        raise Refused(f"{what} came with no Content-Length; check the mirror or proxy that sent it")
    return int(length)


def read_range(
    client: httpx.Client,
    url: str,
    what: str,
    raise_for_status: RaiseForStatus | None,
    start: int,
    end: int | None = None,
) -> Iterator[bytes]:
    """The bytes from `start` up to `end`, also from a server that ignores Range."""
    asked = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end else None
    with get(client, url, what, raise_for_status, asked) as response:
        position = 0
        if response.status_code == 206:
            match = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            if not match or (position := int(match[1])) > start:
                raise Unavailable(f"the server sent another part of {what} than was asked for")
        for chunk in response.iter_bytes():
            if wanted := chunk[max(start - position, 0) : None if end is None else end - position]:
                yield wanted
            position += len(chunk)
            if end is not None and position >= end:
                return


def _read_through_faults(
    client: httpx.Client, url: str, blob: Blob, raise_for_status: RaiseForStatus | None, offset: int
) -> Iterator[bytes]:
    faults = 0
    while True:
        try:
            for chunk in read_range(client, url, blob.name, raise_for_status, offset):
                offset += len(chunk)
                faults = 0
                yield chunk
            return
        except Unavailable:
            faults += 1
            if offset >= blob.size:
                return
            if faults == _ATTEMPTS:
                raise
            time.sleep(0.25 * faults)


def download(
    cache: Cache,
    client: httpx.Client,
    what: str,
    files: list[tuple[Blob, str]],
    on_transfer: OnTransfer,
    raise_for_status: RaiseForStatus | None = None,
    *,
    verify: bool = True,
) -> None:
    """Receives each blob from its address, several at a time. With `verify`, also each damaged one."""
    files = sorted(files, key=lambda file: -file[0].size)
    blobs = [blob for blob, _ in files]
    missing = cache.verify(blobs, on_transfer) if verify else [blob for blob in blobs if not cache.has(blob)]
    jobs = [
        (
            cache.held(blob),
            partial(
                cache.receive if blob in missing else cache.write,
                blob,
                partial(_read_through_faults, client, url, blob, raise_for_status),
            ),
        )
        for blob, url in files
    ]
    total = sum(blob.size for blob, _ in files)
    with cache.space_for(blobs, what):
        in_parallel(what, total, jobs, on_transfer)
