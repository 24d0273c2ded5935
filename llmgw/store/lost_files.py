"""Only copies that a server has lost, and that nodes are asked to give back."""

from collections.abc import Iterable

from pydantic import TypeAdapter
from sqlalchemy import Connection

from llmgw.proto.files import Blob
from llmgw.store import cache_notes, events, operations, wakeups
from llmgw.store.wakeups import Changed

_NOTE = ("lost", "files")
_BY_SOURCE = TypeAdapter(dict[str, list[Blob]])


def by_source(db: Connection) -> dict[str, list[Blob]]:
    return _BY_SOURCE.validate_json(cache_notes.get(db, *_NOTE) or b"{}")


def every(db: Connection) -> list[Blob]:
    return list(dict.fromkeys(blob for blobs in by_source(db).values() for blob in blobs))


def add(db: Connection, source: str, blobs: Iterable[Blob]) -> None:
    lost = by_source(db)
    before = lost.get(source, [])
    if new := [blob for blob in blobs if blob not in before]:
        _save(db, lost | {source: [*before, *new]})
        what = f"the only copy of {source} is damaged or missing; nodes that have it are asked for it"
        events.record(db, operations.SYSTEM, what)


def drop(db: Connection, settled: list[Blob]) -> None:
    before = by_source(db)
    left = {source: [blob for blob in blobs if blob not in settled] for source, blobs in before.items()}
    if left != before:
        _save(db, {source: blobs for source, blobs in left.items() if blobs})


def _save(db: Connection, lost: dict[str, list[Blob]]) -> None:
    cache_notes.put(db, *_NOTE, _BY_SOURCE.dump_json(lost))
    wakeups.notify(db, Changed.LOST_FILES)
