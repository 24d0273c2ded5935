"""The playground. It is a client of the real gateway, with a short-lived key that never reaches the browser."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any, Literal

import httpx
from fastapi import Request
from pydantic import Field, Json
from sqlalchemy import Connection
from starlette.responses import Response, StreamingResponse

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.forms import posted
from llmgw.api.dashboard.pages import HEADERS, page_router
from llmgw.api.roles import TheCaller, needs
from llmgw.config.gateway import GatewayTls
from llmgw.config.server import ServerConfig
from llmgw.control.access import playground
from llmgw.control.cluster import Cluster
from llmgw.proto.accounts import Caller
from llmgw.proto.actions.inputs import checked
from llmgw.proto.address import Address
from llmgw.proto.base import Settings
from llmgw.proto.groups import GroupName
from llmgw.proto.keys import KeyRequest
from llmgw.proto.names import Name
from llmgw.store import events
from llmgw.util.errors import LlmgwError

router = page_router()

KEY_TRAVELS = 15.0
"""How long a new key may take to reach the gateway."""
_keys: dict[tuple[str, str, str], tuple[str, float]] = {}
"""With when each was made. Losing one only costs a new key."""


class Turn(Settings):
    """One message of a chat in the playground."""

    role: Literal["user", "assistant"]
    content: str


class Chat(Settings):
    """What the playground's page sends to ask a model."""

    model: Name
    group: GroupName | None = None
    """The one to charge. Default: the caller's first that has the model."""
    messages: Json[list[Turn]]
    max_tokens: int = Field(256, ge=1, le=8192)


def _client(config: ServerConfig) -> httpx.AsyncClient:
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if (tls := config.gateway.tls) == "cluster":
        trust.load_verify_locations(config.authority_certificate)
    elif isinstance(tls, GatewayTls):
        # The certificate names the gateway as its clients know it, so it is pinned and the name not checked.
        trust.check_hostname = False
        trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        trust.load_verify_locations(tls.certificate)
    patience = config.gateway.wake_timeout + config.gateway.first_token_timeout
    return httpx.AsyncClient(
        base_url=f"{'https' if config.gateway_is_https else 'http'}://{Address.parse(config.listen).dialable()}",
        verify=trust,
        trust_env=False,
        timeout=httpx.Timeout(patience, connect=5),
    )


def _new_key(db: Connection, login: str, model: str, wanted: KeyRequest) -> str:
    events.record(db, login, f"opened a chat with {model} in the playground", model=model)
    return playground.new_key(db, login, wanted)


async def _key(cluster: Cluster, caller: Caller, chat: Chat, refused: str | None) -> tuple[str, float]:
    """What the caller may have is asked each time, so a key that is kept never outlasts a right."""
    wanted = await cluster.store.read(playground.key_request, caller, chat.model, chat.group)
    now, place = time.monotonic(), (str(cluster.config.state_dir), caller.login, wanted.model_dump_json())
    for other, (key, made) in list(_keys.items()):
        if key == refused or now - made > playground.LIFE / 2:
            del _keys[other]
    if place not in _keys:
        _keys[place] = await cluster.store.write(_new_key, caller.login, chat.model, wanted), now
    return _keys[place]


async def _ask(client: httpx.AsyncClient, cluster: Cluster, caller: Caller, chat: Chat) -> httpx.Response:
    body = chat.model_dump(exclude={"group"}) | {"stream": True, "stream_options": {"include_usage": True}}
    key, made = await _key(cluster, caller, chat, None)
    may_renew = time.monotonic() - made > KEY_TRAVELS
    while True:
        request = client.build_request(
            "POST", "/v1/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"}
        )
        answer = await client.send(request, stream=True)
        if answer.status_code != 401 or (not may_renew and time.monotonic() - made > KEY_TRAVELS):
            return answer
        await answer.aclose()
        if may_renew:
            (key, made), may_renew = await _key(cluster, caller, chat, key), False
        await asyncio.sleep(0.1)


def _reason(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", error) if isinstance(error, dict) else error)[:2000]


async def _pieces(answer: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    if answer.status_code != 200:
        await answer.aread()
        is_json = "json" in answer.headers.get("content-type", "")
        why = _reason(answer.json() if is_json else answer.text)
        yield {"error": f"The gateway answers {answer.status_code}: {why}"}
        return
    tokens = None
    async for line in answer.aiter_lines():
        if not line.startswith("data:"):
            continue
        if line[5:].strip() == "[DONE]":
            yield {"done": True, "tokens": tokens, "replica": answer.headers.get("x-llmgw-replica")}
            return
        chunk = json.loads(line[5:])
        if "error" in chunk:
            yield {"error": _reason(chunk)}
            return
        tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            yield {"thought": str(thought)}
        if delta.get("content"):
            yield {"text": str(delta["content"])}


async def _lines(cluster: Cluster, caller: Caller, chat: Chat) -> AsyncIterator[str]:
    """All of it runs inside the response, so a browser that leaves also ends a wait in the gateway's queue."""
    try:
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(_client(cluster.config))
            answer = await _ask(client, cluster, caller, chat)
            stack.push_async_callback(answer.aclose)
            async for piece in _pieces(answer):
                yield json.dumps(piece) + "\n"
        return
    except (httpx.HTTPError, OSError) as error:
        why = f"The gateway at {cluster.config.listen} does not answer ({error or type(error).__name__})."
    except (ValueError, TypeError, AttributeError, LookupError):
        why = "The model's answer is not a stream of chat completions."
    except LlmgwError as error:
        why = str(error)
    yield json.dumps({"error": why}) + "\n"


@router.post("/playground", dependencies=needs("user"))
async def chat(request: Request, cluster: TheCluster, caller: TheCaller) -> Response:
    given = await posted(request)
    wanted = checked(Chat, {name: given[name] for name in Chat.model_fields if given.get(name)})
    # Now, so that a model that is unknown or not allowed is refused before the answer has begun.
    await _key(cluster, caller, wanted, None)
    return StreamingResponse(
        _lines(cluster, caller, wanted),
        headers=HEADERS | {"X-Accel-Buffering": "no"},
        media_type="application/x-ndjson",
    )
