"""Finds requests in the log. The SQL is written out, since the speed depends on the order in which indexes are read."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, select, text

from llmgw.proto.request_log import GapView, RequestQuery
from llmgw.store.request_log.rows import LATEST, exists, split_id
from llmgw.store.tables.request_log import gaps, requests

_WHOLE = """
    SELECT request.*, holder, key, model, api, status, error, stranger FROM ({ids}) AS found
    CROSS JOIN request_log AS request CROSS JOIN request_log_sources AS source CROSS JOIN request_log_results AS result
    WHERE request.at = found.at AND request.nonce = found.nonce AND source.id = request.source
    AND result.id = request.result AND {filters} ORDER BY request.at DESC, request.nonce DESC
"""
_ONE = "SELECT CAST(:at AS BIGINT) AS at, CAST(:nonce AS BIGINT) AS nonce WHERE CAST(:at AS BIGINT) >= :since"
_RESULTS = "SELECT id FROM request_log_results WHERE {filters}"
_SOURCES = """
    SELECT source.id FROM request_log_sources AS source JOIN request_log_results AS result ON result.id = source.result
    WHERE {filters}
"""
# SQLite goes on to the next of the `ids` as soon as a row is too old to be among the newest.
_NEWEST_ON_SQLITE = """
    SELECT at, nonce FROM request_log INDEXED BY request_log_by_{by}
    WHERE {by} IN ({ids}) AND (at, nonce) < (:at, :nonce) AND at >= :since ORDER BY at DESC, nonce DESC LIMIT :limit
"""
# With `{by} = chosen.id`, PostgreSQL might read the whole log by time in the hope of an early match.
_NEWEST_OF_ONE = """
    SELECT at, nonce FROM request_log WHERE ({by}, at, nonce) < (chosen.id, :at, :nonce) AND {by} >= chosen.id
    ORDER BY {by} DESC, at DESC, nonce DESC
"""
# The newest rows belong to those of the `ids` whose own last rows are the newest.
_NEWEST_ON_POSTGRES = f"""
    SELECT at, nonce FROM (
        SELECT id FROM ({{ids}}) AS chosen, LATERAL ({_NEWEST_OF_ONE} LIMIT 1) AS last
        ORDER BY at DESC, nonce DESC LIMIT :limit
    ) AS chosen, LATERAL ({_NEWEST_OF_ONE} LIMIT :limit) AS newest
    WHERE at >= :since ORDER BY at DESC, nonce DESC LIMIT :limit
"""


def nanoseconds(moment: float) -> int:
    return min(int(moment * 1e9), LATEST)


def newest(db: Connection, query: RequestQuery, holder: str | None) -> Sequence[Row[Any]]:
    """Newest first. `holder` stands for the query's account."""
    if not exists(db):
        return []
    equal = {"holder": holder, "key": query.key, "model": query.model, "status": query.status}
    conditions = [f"{name} = :{name}" for name, value in equal.items() if value is not None]
    if query.failed:
        conditions.append("status >= 400")
    filters = " AND ".join(conditions) or "true"
    end = (LATEST if query.until is None else nanoseconds(query.until), 0)
    if query.before is not None:
        end = min(end, split_id(query.before))
    if query.id is not None:
        if split_id(query.id) >= end:
            return []
        statement, end = _WHOLE.format(ids=_ONE, filters=filters), split_id(query.id)
    else:
        by, chosen = ("result", _RESULTS) if holder is None and query.key is None else ("source", _SOURCES)
        ids = _NEWEST_ON_SQLITE if db.dialect.name == "sqlite" else _NEWEST_ON_POSTGRES
        statement = _WHOLE.format(ids=ids.format(by=by, ids=chosen.format(filters=filters)), filters="true")
    if db.dialect.name != "sqlite":
        # It overrates these queries, and would take longer to compile one than to run it.
        db.exec_driver_sql("SET LOCAL jit = off")
    bounds = {"at": end[0], "nonce": end[1], "since": nanoseconds(query.since or 0), "limit": query.limit}
    return db.execute(text(statement), equal | bounds).all()


def oldest(db: Connection) -> float | None:
    at = db.scalar(select(func.min(requests.c.at))) if exists(db) else None
    return None if at is None else at / 1e9


def gaps_within(db: Connection, since: float, until: float) -> list[GapView]:
    """One for each cause."""
    if not exists(db):
        return []
    query = select(gaps.c.cause, func.min(gaps.c.since), func.max(gaps.c.until), func.sum(gaps.c.requests))
    found = db.execute(query.where(gaps.c.until >= since, gaps.c.since <= until).group_by(gaps.c.cause))
    return [
        GapView(cause=cause, since=first, until=last, requests=count) for cause, first, last, count in found
    ]
