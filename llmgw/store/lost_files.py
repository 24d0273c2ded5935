"""Only copies that a server has lost, and that nodes are asked to give back."""

from collections.abc import Iterable

from pydantic import TypeAdapter
from sqlalchemy import Connection

from llmgw.proto.files import Blob
from llmgw.store import cache_notes, events, operations

_NOTE = ("lost", "files")
_BLOBS = TypeAdapter(list[Blob])


def every(db: Connection) -> list[Blob]:
    return _BLOBS.validate_json(cache_notes.get(db, *_NOTE) or b"[]")


def add(db: Connection, source: str, blobs: Iterable[Blob]) -> None:
    before = every(db)
    if new := [blob for blob in blobs if blob not in before]:
        _save(db, [*before, *new])
        what = f"the only copy of {source} is damaged or missing; nodes that have it are asked for it"
        events.record(db, operations.SYSTEM, what)


def drop(db: Connection, settled: list[Blob]) -> None:
    before = every(db)
    if (left := [blob for blob in before if blob not in settled]) != before:
        _save(db, left)


def _save(db: Connection, blobs: list[Blob]) -> None:
    cache_notes.put(db, *_NOTE, _BLOBS.dump_json(blobs))
    # Nodes get the list with their orders, which are read again when the fleet's revision changes.
    operations.replan(db)
