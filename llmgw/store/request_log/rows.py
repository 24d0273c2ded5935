"""Adds requests to the log."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Column, Connection, Table, func, insert, inspect, select, text, update

from llmgw.proto.log_batch import Entry, Gap
from llmgw.store.tables.request_log import gaps, metadata, requests, results, size, sources

LATEST = 2**63 - 1
"""In nanoseconds."""


class Sender(NamedTuple):
    """Whose a request was. Either is empty if it is not known."""

    holder: str
    """The account, in a form that stays its person's when the login passes to another."""
    key: str


NOBODY = Sender("", "")


def exists(db: Connection) -> bool:
    """The first batch makes the tables."""
    return inspect(db).has_table(size.name)


def split_id(id: bytes | str) -> tuple[int, int]:
    """Its arrival and its random part."""
    return min(int(id[-24:-8], 16), LATEST), int(id[-8:], 16)


def join_id(at: int, nonce: int) -> str:
    return f"req_{at:016x}{nonce:08x}"


def _from_json(db: Connection, columns: Iterable[Column[Any]]) -> str:
    """A query whose rows are those of the JSON in `:rows`.

    The driver would take Python's lock again for each row of an `executemany`, and so hold up the server's threads.
    """
    if db.dialect.name == "sqlite":
        fields = [f"json_extract(value, '$[{n}]') AS {each.name}" for n, each in enumerate(columns)]
        return f"SELECT {', '.join(fields)} FROM json_each(:rows)"
    fields = [
        f"CAST(value ->> {n} AS {each.type.compile(db.dialect)}) AS {each.name}"
        for n, each in enumerate(columns)
    ]
    return f"SELECT {', '.join(fields)} FROM jsonb_array_elements(CAST(:rows AS jsonb))"


def _as_json(rows: Collection[Sequence[object]]) -> dict[str, str]:
    return {"rows": msgspec.json.encode(list(rows)).decode()}


def _insert_new(db: Connection, table: Table, rows: Collection[Sequence[object]]) -> int:
    """Gives how many of them the table lacked."""
    if not rows:
        return 0
    # Without a WHERE, SQLite reads the ON as part of a join.
    statement = f"INSERT INTO {table.name} {_from_json(db, table.c)} WHERE true ON CONFLICT DO NOTHING"
    return db.execute(text(statement), _as_json(rows)).rowcount


def _numbered(db: Connection, table: Table, wanted: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, ...], int]:
    """The id of each row, which is added if it is new."""
    columns, distinct = list(table.c)[1:], set(wanted)
    same = " AND ".join(f"known.{each.name} = given.{each.name}" for each in columns)
    id = f"(SELECT id FROM {table.name} AS known WHERE {same})"
    found = db.execute(text(f"SELECT {id}, * FROM ({_from_json(db, columns)}) AS given"), _as_json(distinct))
    ids = {tuple(row[1:]): row[0] for row in found.all() if row[0] is not None}
    if missing := distinct - ids.keys():
        last = db.scalar(select(func.max(table.c.id))) or 0
        new = {row: number for number, row in enumerate(missing, last + 1)}
        _insert_new(db, table, [(number, *row) for row, number in new.items()])
        ids |= new
    return ids


def add(
    db: Connection, entries: Sequence[Entry], senders: Mapping[str, Sender], lacking: Sequence[Gap] = ()
) -> None:
    """`senders` are by an entry's `key`. What the log already has is passed over."""
    if not exists(db):
        metadata.create_all(db)
        db.execute(insert(size).values(requests=0))
    ended = [(each.model, each.api.decode(), each.status, each.error, each.stranger) for each in entries]
    result_ids = _numbered(db, results, ended)
    sent = [
        (*senders.get(each.key, NOBODY), result_ids[result])
        for each, result in zip(entries, ended, strict=True)
    ]
    source_ids = _numbered(db, sources, sent)
    rows = [
        (
            *split_id(entry.id),
            round(entry.queue * 1e6),
            None if entry.first_token is None else round(entry.first_token * 1e6),
            round(entry.total * 1e6),
            entry.prompt_tokens,
            entry.completion_tokens,
            entry.cached_tokens,
            source_ids[source],
            source[-1],
            entry.retries,
            entry.continued,
            entry.replica,
            entry.failure,
        )
        for entry, source in zip(entries, sent, strict=True)
    ]
    count_change(db, _insert_new(db, requests, rows))
    _insert_new(db, gaps, [(gap.cause, gap.until, gap.since, gap.requests) for gap in lacking])


def count_change(db: Connection, by: int) -> None:
    db.execute(update(size).values(requests=size.c.requests + by))
