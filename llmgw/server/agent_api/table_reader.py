"""Reads from the store what has changed in the gateways' table."""

import time
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.control.restore import found
from llmgw.proto.table_text import TableText, difference, head_of
from llmgw.store import keys, routes
from llmgw.store.routes import Revisions

RESCAN_EVERY = 3600.0
"""No write marks a key that expired long ago, so all keys are read this often, and when the clock jumps."""
CLOCK_JUMP = 60.0


class Reading(NamedTuple):
    """The result of one look at the store for changes to the gateways' table."""

    revisions: Revisions
    text: TableText
    """A change, or a whole table if its head has changed."""
    provisional: bool


class TableReader:
    """Reads only what has changed in the gateways' table, and all of it now and then."""

    def __init__(self) -> None:
        self._scanned_at = self._clock_offset = 0.0

    def read(self, db: Connection, known: TableText, last: Reading | None) -> Reading:
        """`known` is the whole table as of `last`."""
        now = routes.revisions(db)
        # A store's revisions fall when its database fails over to a replica that was behind.
        if last is None or now.keys < last.revisions.keys or self._scan_is_due():
            return self._read_all(db, now, known)
        change = TableText()
        if now.routes != last.revisions.routes:
            table = found.table(db, with_keys=False)
            if head_of(table) != known.head:
                return self._read_all(db, now, known)
            change.routes = difference(known.routes, TableText.of(table).routes)
        if now.keys != last.revisions.keys:
            changed = keys.changed_after(db, last.revisions.keys, found.keys_made_since(db))
            change.keys = {id: key.model_dump_json().encode() if key else None for id, key in changed.items()}
        return Reading(now, change, last.provisional)

    def _scan_is_due(self) -> bool:
        now = time.monotonic()
        return (
            now - self._scanned_at > RESCAN_EVERY or abs(time.time() - now - self._clock_offset) > CLOCK_JUMP
        )

    def _read_all(self, db: Connection, now: Revisions, known: TableText) -> Reading:
        began, offset = time.monotonic(), time.time() - time.monotonic()
        table = found.table(db)
        text = TableText.of(table)
        if table.provisional:
            # A gateway that keeps its own, newer table takes only these from it.
            text.keys.update(dict.fromkeys(keys.revoked(db)))
        if text.head == known.head:
            text = TableText(None, difference(known.routes, text.routes), difference(known.keys, text.keys))
        self._scanned_at, self._clock_offset = began, offset
        return Reading(now, text, table.provisional)
