"""The gateways' table as JSON text, entry by entry, so that a change costs nothing for the other entries."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from llmgw.proto.routes import RouteTable, TablePiece

PIECE = 128 * 1024
"""Bytes. A gateway parses one in a few milliseconds, between requests."""
_HEAD = RouteTable.model_fields.keys() - {"revision", "routes", "keys"}


def head_of(table: RouteTable) -> bytes:
    """The fields that hold for the whole table, without the braces."""
    return table.model_dump_json(include=_HEAD).encode()[1:-1]


@dataclass
class TableText:
    """Holds the gateways' table, or a change to it, as ready JSON for each entry.

    It is a whole table if it has a `head`, and otherwise a change. An entry that is None is removed.
    """

    head: bytes | None = None
    routes: dict[str, bytes | None] = field(default_factory=dict)
    keys: dict[str, bytes | None] = field(default_factory=dict)

    @classmethod
    def of(cls, table: RouteTable) -> Self:
        return cls(
            head_of(table),
            {route.model: route.model_dump_json().encode() for route in table.routes},
            {key.sha256: key.model_dump_json().encode() for key in table.keys},
        )

    @classmethod
    def of_piece(cls, piece: TablePiece) -> Self:
        text = cls.of(piece)
        text.head = text.head if piece.first else None
        text.routes.update(dict.fromkeys(piece.removed_routes))
        text.keys.update(dict.fromkeys(piece.removed_keys))
        return text

    def copy(self) -> "TableText":
        return TableText(self.head, self.routes.copy(), self.keys.copy())

    def add(self, change: "TableText", *, keep_removals: bool) -> None:
        for own, changed in ((self.routes, change.routes), (self.keys, change.keys)):
            for name, entry in changed.items():
                if entry is None and not keep_removals:
                    own.pop(name, None)
                else:
                    own[name] = entry

    def pieces(self, revision: int = 0) -> Iterator[bytes]:
        """The JSON of each `TablePiece`. Each is one line."""
        head, size = self.head, 0
        lists: dict[bytes, list[bytes]] = {}
        for kind, entries in ((b"routes", self.routes), (b"keys", self.keys)):
            for name, entry in entries.items():
                if size >= PIECE:
                    yield _piece(head, revision, lists, last=False)
                    head, size, lists = None, 0, {}
                text = json.dumps(name).encode() if entry is None else entry
                lists.setdefault(b"removed_" + kind if entry is None else kind, []).append(text)
                size += len(text)
        yield _piece(head, revision, lists, last=True)

    def in_one_message(self, revision: int, most: int) -> tuple[bytes, bool]:
        """A `RouteTable` of at most `most` bytes, and whether it holds everything.

        What does not fit is left out, so that revocations still arrive: the newest keys and the largest routes.
        """
        routes = [entry for entry in self.routes.values() if entry]
        keys = [entry for entry in self.keys.values() if entry]
        room = most - len(self.head or b"") - 200
        whole = _size(routes) + _size(keys) <= room
        if not whole:
            routes = _as_many_as_fit(sorted(routes, key=len), max(room // 2, room - _size(keys)))
            keys = _as_many_as_fit(keys, room - _size(routes))
        return _piece(self.head, revision, {b"routes": routes, b"keys": keys}, last=True), whole


def difference(old: dict[str, bytes | None], new: dict[str, bytes | None]) -> dict[str, bytes | None]:
    changed = {name: entry for name, entry in new.items() if old.get(name) != entry}
    return changed | {name: None for name, entry in old.items() if entry and name not in new}


def _piece(head: bytes | None, revision: int, lists: dict[bytes, list[bytes]], *, last: bool) -> bytes:
    fields = [b'"revision":%d' % revision, b'"first":false' if head is None else head]
    if not last:
        fields.append(b'"last":false')
    fields += [b'"%b":[%b]' % (name, b",".join(entries)) for name, entries in lists.items()]
    return b'{%b,"heartbeats":true}' % b",".join(fields)


def _size(entries: list[bytes]) -> int:
    return sum(map(len, entries)) + len(entries)


def _as_many_as_fit(entries: list[bytes], room: int) -> list[bytes]:
    for count, entry in enumerate(entries):
        room -= len(entry) + 1
        if room < 0:
            return entries[:count]
    return entries
