"""What `/health` answers, and what a client is told by a gateway that has no table."""

from llmgw.gateway.table import Table
from llmgw.relay.errors import ApiError


def health(table: Table) -> bytes:
    """The body of a 200. Out of date is no failure, or a server's outage would take every gateway out."""
    if not table.loaded:
        raise no_table(table)
    if seconds := table.out_of_date_for:
        return b'{"status":"out_of_date","seconds":%d}' % seconds
    if table.keys_withheld:
        return b'{"status":"restore_waiting"}'
    return b'{"status":"ok"}'


def no_table(table: Table) -> ApiError:
    if table.revoked:
        return ApiError(503, "gateway_revoked", "this gateway's certificate is revoked; use another gateway")
    message = "the gateway has not yet heard from a server, so it knows no keys and no models"
    return ApiError(503, "gateway_starting", message, retry_after=2)
