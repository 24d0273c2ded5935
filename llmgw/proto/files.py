"""Files in the cache, and the progress of moving them."""

from collections.abc import Callable
from typing import Any

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.names import Sha256


class Blob(Message):
    """Names a file in a cache by its digest."""

    name: str = Field(pattern=r"^[^/.\x00][^/\x00]*$", max_length=255)
    size: int = Field(ge=0)
    sha256: Sha256


class CondaPackage(Message):
    """One conda package: its archive, and what is needed to install it."""

    blob: Blob
    record: dict[str, Any]
    """The package's repodata record, less its address."""


class CondaLock(Message):
    """An exact package set. With its blobs, it installs with no network."""

    platform: str
    packages: list[CondaPackage]


class Transfer(Message):
    """Tells how far a download or other long work has got."""

    what: str
    done: int = 0
    total: int | None = None


OnTransfer = Callable[[Transfer], None]
"""Called often during long work. It cancels the work by raising."""
