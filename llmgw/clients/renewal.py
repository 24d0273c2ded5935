"""Keeps a node's or a gateway's certificate fresh, whichever of the two clocks is wrong."""

import asyncio
import logging
import threading
import time
from collections.abc import Sequence

import grpc

from llmgw.clients.channel import dial
from llmgw.proto import agent_api
from llmgw.security.credentials import Credentials
from llmgw.security.keys import UNDATED, Holder

log = logging.getLogger(__name__)

LONGEST_RETRY = 10.0
WHILE_CLOCKS_DIFFER = 60.0

link_failed = threading.Event()
"""Set it when a call to a server fails. The server's clock may find the certificate expired, though ours does not."""


def is_better(fresh: Holder, held: Holder, now: float) -> bool:
    """`fresh.issued_at` is what the server's clock says, and `now` what ours does."""
    if fresh.not_after <= now < held.not_after:
        # The server's clock is far behind. Gateways and runners would refuse each other's new certificates.
        return False
    return held.is_due(fresh.issued_at) or (held.is_due(now) and not fresh.is_due(now))


async def keep_renewed(servers: Sequence[str], credentials: Credentials) -> None:
    """Runs for ever. It dials with the renewal certificate, so it also works after the other has expired."""
    failures, quiet_until, clocks_differ = 0, 0.0, False
    held = Holder.of(credentials.certificate.read_bytes())
    while True:
        if not link_failed.is_set() and not (held.is_due(time.time()) and time.monotonic() >= quiet_until):
            await asyncio.sleep(1)
            continue
        link_failed.clear()
        try:
            async with dial(servers[failures % len(servers)], credentials, renewing=True) as channel:
                renew: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(agent_api.RENEW)
                offered = agent_api.Certificates.model_validate_json(await renew(UNDATED, timeout=10))
            fresh = Holder.of(offered.certificate.encode())
            held = Holder.of(credentials.certificate.read_bytes())
            if is_better(fresh, held, time.time()):
                credentials.save(offered)
                held = fresh
                log.info("renewed the certificate")
        except (grpc.aio.AioRpcError, OSError) as error:
            if failures % 60 == 0 and held.is_due(time.time()):
                cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
                log.warning("cannot renew the certificate yet: %s", cause)
            failures += 1
            await asyncio.sleep(min(1 + failures, LONGEST_RETRY))
            continue
        if fresh.is_due(time.time()) and not clocks_differ:
            log.warning("this machine's clock and the server's differ by %d s", time.time() - fresh.issued_at)
        failures, clocks_differ = 0, fresh.is_due(time.time())
        quiet_until = time.monotonic() + WHILE_CLOCKS_DIFFER if clocks_differ else 0.0
        await asyncio.sleep(min(LONGEST_RETRY, max((held.not_after - held.issued_at) / 10, 1)))
        link_failed.clear()
