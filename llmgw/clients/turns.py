"""Asks a server whether a step of this node's turn is due, and hands it a script's output."""

import grpc

from llmgw.clients.channel import call_once
from llmgw.proto import agent_api
from llmgw.proto.base import Message
from llmgw.proto.turns import Permit, PermitRequest, ScriptOutput
from llmgw.security.credentials import Credentials
from llmgw.util.errors import Refused, Unavailable

TIMEOUT = 15.0


def _call(server: str, credentials: Credentials, method: str, request: Message) -> bytes:
    try:
        return call_once(server, credentials, method, request.model_dump_json().encode(), TIMEOUT)
    except grpc.RpcError as error:
        kind = Refused if error.code() == grpc.StatusCode.FAILED_PRECONDITION else Unavailable
        raise kind(f"{server}: {error.details()}") from None


def ask_permit(server: str, credentials: Credentials, request: PermitRequest) -> Permit:
    return Permit.model_validate_json(_call(server, credentials, agent_api.PERMIT, request))


def send_output(server: str, credentials: Credentials, output: ScriptOutput) -> None:
    _call(server, credentials, agent_api.KEEP_OUTPUT, output)
