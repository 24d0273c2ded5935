"""Sends the server those of this node's files whose only copy it has lost."""

import asyncio
import logging
from functools import partial
from itertools import chain

import grpc

from llmgw.activities.node.site import Site
from llmgw.artifacts.cache import read_file
from llmgw.host.tasks import off_loop
from llmgw.proto import door
from llmgw.proto.errors import LlmgwError
from llmgw.proto.files import Blob
from llmgw.uplink.channel import dial_blocking

log = logging.getLogger(__name__)

EVERY = 2.0
AFTER_A_FAILURE = 60.0


async def keep_giving_back(site: Site) -> None:
    while True:
        await asyncio.sleep(EVERY)
        # The orders are read again for each, since another node may have sent it meanwhile.
        for blob in _lost(site):
            try:
                if blob in _lost(site):
                    await off_loop(partial(give_back, site, blob))
            except (LlmgwError, OSError, grpc.RpcError) as error:
                log.warning("cannot give %s back to the server: %s", blob.name, error)
                await asyncio.sleep(AFTER_A_FAILURE)


def _lost(site: Site) -> list[Blob]:
    return site.storage.orders.lost if site.storage.orders else []


def give_back(site: Site, blob: Blob) -> None:
    if not site.cache.has(blob):
        return
    with site.storage.fetching([blob.sha256]):
        if site.cache.verify([blob], lambda _: None):
            return
        with dial_blocking(site.server, site.credentials) as channel:
            send: grpc.StreamUnaryMultiCallable[bytes, bytes] = channel.stream_unary(door.GIVE_BACK)
            try:
                send(chain([blob.sha256.encode()], read_file(site.cache.path(blob.sha256), 0)))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.NOT_FOUND:
                    raise
