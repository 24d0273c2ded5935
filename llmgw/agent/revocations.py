"""Keeps the list of revoked gateways on the node's disk, where runners read it with or without an agent."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc
from pydantic import ValidationError

from llmgw.proto import agent_api
from llmgw.proto.agent_api import Revocations
from llmgw.util.files import write_atomic

log = logging.getLogger(__name__)

RETRY_AFTER = 2.0


@asynccontextmanager
async def following(channel: grpc.aio.Channel, file: Path) -> AsyncIterator[None]:
    """Follows the server's list for as long as the reports use `channel`."""
    task = asyncio.create_task(_keep_following(channel, file))
    try:
        yield
    finally:
        task.cancel()


def _kept(file: Path) -> Revocations:
    try:
        return Revocations.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return Revocations()


def keep(file: Path, told: Revocations) -> None:
    kept = _kept(file)
    if told.mark is None:
        # A restored store that waits to be confirmed may have forgotten revocations.
        told = Revocations(gateways=sorted({*kept.gateways, *told.gateways}), mark=kept.mark)
    if told != kept:
        write_atomic(file, told.model_dump_json(), 0o644)


async def _keep_following(channel: grpc.aio.Channel, file: Path) -> None:
    follow: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(agent_api.REVOCATIONS)
    complained = False
    while True:
        try:
            # The reports say why a server does not answer.
            with suppress(grpc.aio.AioRpcError):
                kept = await asyncio.to_thread(_kept, file)
                call = follow(kept.model_dump_json().encode())
                try:
                    async for message in call:
                        await asyncio.to_thread(keep, file, Revocations.model_validate_json(message))
                        complained = False
                finally:
                    call.cancel()
        except (OSError, ValidationError) as error:
            if not complained:
                log.warning("cannot note the revoked gateways in %s: %s", file, error)
            complained = True
        await asyncio.sleep(RETRY_AFTER)
