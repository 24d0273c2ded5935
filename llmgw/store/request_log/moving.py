"""Reads requests back as they were added, so that another database can be given them."""

from sqlalchemy import Connection

from llmgw.proto.log_batch import Entry, Gap
from llmgw.proto.request_log import MOST_LISTED, RequestQuery
from llmgw.store.request_log import rows, search
from llmgw.store.request_log.rows import Sender
from llmgw.store.tables.request_log import gaps


def page(db: Connection, before: str | None) -> tuple[list[Entry], dict[str, Sender]]:
    """The newest that came before a request."""
    entries, senders = [], {}
    for row in search.newest(db, RequestQuery(before=before, limit=MOST_LISTED), None):
        senders[key := f"{row.holder} {row.key}"] = Sender(row.holder, row.key)
        entry = Entry(
            key=key,
            model=row.model,
            id=rows.join_id(row.at, row.nonce).encode(),
            api=row.api.encode(),
            status=row.status,
            error=row.error,
            replica=row.replica,
            failure=row.failure,
            retries=row.retries,
            continued=bool(row.continued),
            prompt_tokens=row.prompt_tokens,
            completion_tokens=row.completion_tokens,
            cached_tokens=row.cached_tokens,
            queue=row.queue / 1e6,
            first_token=None if row.first_token is None else row.first_token / 1e6,
            total=row.total / 1e6,
            stranger=bool(row.stranger),
        )
        entries.append(entry)
    return entries, senders


def every_gap(db: Connection) -> list[Gap]:
    return [Gap(**row) for row in db.execute(gaps.select()).mappings()] if rows.exists(db) else []
