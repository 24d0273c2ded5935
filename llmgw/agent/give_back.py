"""Sends the server those of this node's files whose only copy it has lost."""

import asyncio
import logging
from functools import partial
from itertools import chain

import grpc

from llmgw.agent.context import AgentContext
from llmgw.clients.channel import dial_blocking
from llmgw.proto import agent_api
from llmgw.proto.files import Blob
from llmgw.util.errors import LlmgwError
from llmgw.util.files import read_file
from llmgw.util.tasks import off_loop

log = logging.getLogger(__name__)

EVERY = 2.0
AFTER_A_FAILURE = 60.0


async def keep_giving_back(context: AgentContext) -> None:
    while True:
        await asyncio.sleep(EVERY)
        # The list is read again for each, since another node may have sent it meanwhile.
        for blob in _lost(context):
            try:
                if blob in _lost(context):
                    await off_loop(partial(give_back, context, blob))
            except (LlmgwError, OSError, grpc.RpcError) as error:
                log.warning("cannot give %s back to the server: %s", blob.name, error)
                await asyncio.sleep(AFTER_A_FAILURE)


def _lost(context: AgentContext) -> list[Blob]:
    return context.storage.desired.lost if context.storage.desired else []


def give_back(context: AgentContext, blob: Blob) -> None:
    if not context.cache.has(blob):
        return
    with context.storage.fetching([blob.sha256]):
        if context.cache.verify([blob], lambda _: None):
            return
        with dial_blocking(context.server, context.credentials) as channel:
            send: grpc.StreamUnaryMultiCallable[bytes, bytes] = channel.stream_unary(agent_api.GIVE_BACK)
            try:
                send(chain([blob.sha256.encode()], read_file(context.cache.path(blob.sha256))))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.NOT_FOUND:
                    raise
