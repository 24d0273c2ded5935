"""Answers what happened to a request."""

import time
from typing import Any

from sqlalchemy import Row

from llmgw.control.cluster import Cluster
from llmgw.proto.log_batch import arrival_of
from llmgw.proto.request_log import Coverage, GapView, RequestQuery, RequestView
from llmgw.store import holders
from llmgw.store.request_log import rows, search
from llmgw.util.readable import count, format_moment
from llmgw.util.times import check_period

MEANINGS = {
    "backend_error": "the engine refused it, and told the client why",
    "backend_failed": "the engine gave no whole answer",
    "backend_timeout": "the engine was silent for too long",
    "client_left": "the client closed the connection before the end, as it does at its own timeout",
    "client_stalled": "the client had stopped reading the answer when the connection ended",
    "context_length_exceeded": "the prompt and the answer do not fit the model's context",
    "gateway_busy": "the key's open requests held too much memory",
    "gateway_stopping": "the gateway was stopping",
    "insufficient_quota": "a budget was spent",
    "internal_error": "the gateway failed; its own log says where",
    "invalid_api_key": "the key was missing, unknown, expired or revoked",
    "model_not_allowed": "the key may not use this model",
    "model_not_found": "it named a model that does not exist",
    "model_unavailable": "no replica could take it",
    "queue_full": "too many requests were waiting for the model",
    "rate_limit_exceeded": "the key was at one of its limits",
    "request_timeout": "the client did not send all of it in time",
    "unknown_url": "the gateway has no such path; check the client's base URL",
}
"""The log keeps no error's own message, which may quote the request. Other codes speak for themselves."""
_CAUSES = {
    "backlog": "a gateway dropped them while no server took its log",
    "strangers": "they had no valid key, and there were too many",
}


def _detail(row: Row[Any]) -> str | None:
    parts = [MEANINGS.get(row.error), row.failure]
    if row.continued:
        parts.append("its stream went on at another replica")
    elif row.retries:
        parts.append(f"it was sent {count(row.retries + 1, 'time')}")
    return "; ".join(part for part in parts if part) or None


def _view(row: Row[Any], account: str | None) -> RequestView:
    return RequestView(
        id=rows.join_id(row.at, row.nonce),
        at=row.at / 1e9,
        key=row.key or None,
        account=account,
        model=row.model or None,
        api=row.api or None,
        replica=row.replica or None,
        status=row.status,
        error=row.error or None,
        detail=_detail(row),
        retries=row.retries,
        continued=row.continued,
        prompt_tokens=row.prompt_tokens,
        completion_tokens=row.completion_tokens,
        cached_tokens=row.cached_tokens,
        queue_ms=row.queue / 1e3,
        first_token_ms=None if row.first_token is None else row.first_token / 1e3,
        total_ms=row.total / 1e3,
    )


async def listing(cluster: Cluster, query: RequestQuery) -> list[RequestView]:
    """The newest that match, newest first."""
    check_period(query.since, query.until)
    store, holder = cluster.store, None
    if query.account is not None:
        holder = (await store.read(holders.of_accounts, [query.account]))[query.account]
    found = await store.request_log.read(search.newest, query, holder)
    accounts = await store.read(holders.as_accounts, {row.holder for row in found if row.holder})
    return [_view(row, accounts.get(row.holder)) for row in found]


def _note(gap: GapView) -> str:
    period = f"from {format_moment(gap.since)} to {format_moment(gap.until)}"
    return f"The log lacks {count(gap.requests, 'request')} {period}: {_CAUSES[gap.cause]}."


async def coverage(cluster: Cluster, query: RequestQuery, *, with_strangers: bool) -> Coverage:
    """Of the query's period, or of the moment that its id names."""
    since, until = query.since or 0.0, time.time() if query.until is None else query.until
    if query.id is not None:
        since = until = arrival_of(query.id.removeprefix("req_"))
    requests, on = cluster.store.request_log, bool(cluster.config.request_log.max_rows)
    oldest, gaps = await requests.read(search.oldest), await requests.read(search.gaps_within, since, until)
    gaps = [gap for gap in gaps if with_strangers or gap.cause != "strangers"]
    notes = [_note(gap) for gap in gaps]
    if not on:
        notes.append("The log is off, since `request_log.max_rows` is 0 in server.yaml.")
    elif oldest is not None and (since or until) < oldest:
        notes.append(f"The log begins at {format_moment(oldest)}.")
    return Coverage(on=on, oldest=oldest, gaps=gaps, notes=notes)
