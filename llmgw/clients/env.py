"""Asks a server for the variables that a replica's engine is to have."""

import grpc
from pydantic import TypeAdapter

from llmgw.clients.channel import call_once
from llmgw.proto import agent_api
from llmgw.security.credentials import Credentials
from llmgw.util.errors import Refused, Unavailable


def fetch_env(server: str, credentials: Credentials, replica: str) -> dict[str, str]:
    try:
        reply = call_once(server, credentials, agent_api.ENV, replica.encode(), timeout=30)
    except grpc.RpcError as error:
        kind = Refused if error.code() == grpc.StatusCode.PERMISSION_DENIED else Unavailable
        raise kind(f"cannot get the model's `env` from {server}: {error.details()}") from None
    return TypeAdapter(dict[str, str]).validate_json(reply)
