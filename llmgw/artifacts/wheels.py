"""Installs an exact set of wheels from the cache into a Python's prefix, with no network."""

import zipfile
from contextlib import suppress
from pathlib import Path

from llmgw.artifacts import child
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.progress import Meter
from llmgw.proto.files import Blob, OnTransfer
from llmgw.util.errors import Refused
from llmgw.util.files import exclusive, explained

CHILD = "llmgw.artifacts.wheels_child"
JOURNAL = ".llmgw-wheels"
"""The digests of the wheels that are whole on the disk, and at last `DONE`."""
DONE = "done"
_BYTECODE = 1.1


def journal(prefix: Path) -> list[str]:
    with explained(prefix), suppress(FileNotFoundError):
        return (prefix / JOURNAL).read_text().split()
    return []


def room_needed(cache: Cache, wheels: list[Blob], prefix: Path) -> int:
    """For those that are still to be unpacked."""
    done, size = journal(prefix), 0
    for wheel in wheels:
        if wheel.sha256 not in done:
            try:
                with zipfile.ZipFile(cache.path(wheel.sha256)) as archive:
                    size += sum(entry.file_size for entry in archive.infolist())
            except zipfile.BadZipFile:
                raise Refused(f"{wheel.name} is not a wheel; check the index that sent it") from None
    return int(size * _BYTECODE)


def install(cache: Cache, wheels: list[Blob], prefix: Path, on_transfer: OnTransfer) -> None:
    """Goes on from where any earlier attempt ended."""
    prefix, what = prefix.absolute(), f"unpacking {len(wheels)} wheels"
    with exclusive(prefix.with_name(f".{prefix.name}.lock"), Meter(what, None, on_transfer).beat):
        if DONE not in journal(prefix):
            request = {"do": "install", "cache": str(cache.root), "prefix": str(prefix), "what": what}
            child.run(CHILD, request | {"wheels": [each.model_dump() for each in wheels]}, what, on_transfer)
