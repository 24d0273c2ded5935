"""What a server's cache holds, as `llmgw ctl cache` shows it."""

from typing import Literal

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.proto.views import Body

Kind = Literal["weights", "packages", "unfinished", "unknown"]


class CacheEntry(Message):
    """Files that have one source, and stay or go for the same reason."""

    id: str
    source: str
    kind: Kind
    size: int
    needed_by: list[str]
    """Such as `chat`, `chat (rollback)` or `installs`. Nothing removes an entry that is needed."""
    only_copy: bool
    """The files could not be fetched again, so only `cache remove` removes them."""
    files: list[Blob]

    @property
    def unused(self) -> bool:
        return not self.needed_by and not self.only_copy


class CacheView(Message):
    """Lists what a server's cache holds, and the space on its disk."""

    folder: str
    free: int
    reserve: int
    """The bytes that no download may use."""
    entries: list[CacheEntry]


class PruneRequest(Body):
    """Asks to remove all that the cache holds and nothing needs."""

    dry_run: bool = False


class RemoveRequest(Body):
    """Asks to remove these entries of the cache, even if they are only copies."""

    ids: list[str]
    dry_run: bool = False


class Pruned(Message):
    """Says what was removed from the cache, or what would be."""

    dry_run: bool
    removed: list[CacheEntry]
    freed: int
    only_copies: list[CacheEntry] = Field(default_factory=list)
    """Those that nothing needs, and that stay."""
