"""Hands a failed replica's log to a server."""

import logging

import grpc

from llmgw.clients.channel import call_once
from llmgw.proto import agent_api
from llmgw.security.credentials import Credentials

log = logging.getLogger(__name__)

TIMEOUT = 5.0


def send_log(server: str, credentials: Credentials, replica: str, content: bytes) -> None:
    """Sends the end of `content`. It never raises, since the replica's GPUs must be freed regardless."""
    text = content[-agent_api.LONGEST_LOG :].decode(errors="replace")
    request = agent_api.FailedLog(replica=replica, text=text).model_dump_json().encode()
    try:
        call_once(server, credentials, agent_api.KEEP_LOG, request, TIMEOUT)
    except grpc.RpcError as error:
        log.warning("cannot send the log of %s to %s: %s", replica, server, error.details())
