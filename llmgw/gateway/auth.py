"""Finds a request's API key in the table."""

import time
from datetime import UTC, datetime

from llmgw.gateway.health import no_table
from llmgw.gateway.table import Key, Table
from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange
from llmgw.security.tokens import digest

_SEND_A_KEY = "send `Authorization: Bearer KEY`, with a key from `llmgw ctl keys create NAME`"
_SIGN_IN_AGAIN = "sign in to llmgw's dashboard with single sign-on, and this key works again"


def find_key(table: Table, exchange: Exchange) -> Key | None:
    caller, headers = exchange.caller, exchange.headers
    sent, last = (headers.get(b"authorization"), headers.get(b"x-api-key")), caller.last_key
    # A connection nearly always carries one key. Only the hashing is spared: the table is asked each time.
    if last and last[0] == sent and (key := table.keys.get(last[1])):
        return key
    for offered in _offered(exchange):
        if offered and (key := table.keys.get(digest(offered))):
            caller.last_key = sent, key.sha256
            return key
    return None


async def await_key(table: Table, exchange: Exchange) -> Key:
    """A key that was created a moment ago may still be on its way."""
    if not table.loaded and not await table.find_fresh(lambda: table.loaded):
        raise no_table(table)
    if not any(_offered(exchange)):
        raise _unauthorized("the request has no API key")
    key = await table.find_fresh(lambda: find_key(table, exchange))
    if key is None and table.keys_withheld:
        raise _unauthorized("the API key is unknown, or waits for a restored backup to be confirmed")
    return require_valid(key)


def has_ended(key: Key) -> bool:
    return key.expires_at is not None and (key.suspended or time.time() >= key.expires_at)


def require_valid(key: Key | None) -> Key:
    if key is None:
        raise _unauthorized("the API key is unknown or revoked")
    if key.expires_at is not None and has_ended(key):
        if key.suspended:
            raise _unauthorized("the API key's account is suspended", _SIGN_IN_AGAIN)
        at = datetime.fromtimestamp(key.expires_at, UTC)
        raise _unauthorized(f"the API key expired at {at:%Y-%m-%d %H:%M} UTC")
    return key


def offered_digest(exchange: Exchange) -> str:
    """Empty if the request has no key."""
    return next((digest(offered) for offered in _offered(exchange) if offered), "")


def _offered(exchange: Exchange) -> tuple[bytes, bytes]:
    """Either may hold the key: some clients fill the header that they do not use with a placeholder."""
    headers = exchange.headers
    scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
    return bearer.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip()


def _unauthorized(problem: str, fix: str = _SEND_A_KEY) -> ApiError:
    return ApiError(401, "invalid_api_key", f"{problem}; {fix}", headers=[(b"www-authenticate", b"Bearer")])
