"""Finds out whether a backend's chat template shows the model every instruction of a chat.

Some templates skip all but the first, or the last, and raise no error. Only the engine runs the template, so it is
asked: if a longer instruction makes no longer prompt, that instruction is lost.
"""

import asyncio
import time
from contextlib import suppress

import msgspec

from llmgw.gateway import system_messages
from llmgw.gateway.apis import CHAT
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.refusals import ABOUT_THE_REQUEST
from llmgw.gateway.usage import usage_within
from llmgw.relay.errors import UpstreamError

_SHORT, _LONG = "Hi", "Hi to you, and to all who read this."
_LONGEST = 300.0
"""It may have to wait in a busy engine's queue."""


async def fitted(backend: Backend, model: str, body: Body, timeout: float) -> Body:
    """The chat in a form of which the model sees everything. While that is not known, it takes the safe form.

    All requests share one probe, and wait for it only during its first `timeout` seconds.
    """
    if model not in backend.keeps_instructions:
        if model not in backend.template_probes:
            backend.template_probes[model] = (
                asyncio.create_task(_probe(backend, model)),
                time.monotonic() + timeout,
            )
        probe, until = backend.template_probes[model]
        if (left := until - time.monotonic()) > 0:
            await asyncio.wait([probe], timeout=left)
    return body if backend.keeps_instructions.get(model) else system_messages.with_none_late(body)


async def _probe(backend: Backend, model: str) -> None:
    try:
        with suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(_LONGEST):
                keeps = await _keeps_all(backend, backend.model or model)
            if keeps is not None:
                backend.keeps_instructions[model] = keeps
    finally:
        del backend.template_probes[model]


async def _keeps_all(backend: Backend, model: str) -> bool | None:
    """None if it cannot answer now. An endpoint that will never tell is trusted."""
    # A replica is never sent a `developer` message.
    roles = ("system", "system" if backend.is_replica else "developer", "user", "assistant", "system", "user")
    instructions = [place for place, role in enumerate(roles) if role not in ("user", "assistant")]
    asked = CHAT.probe | {"model": model}
    if backend.adapters:
        # Or llama.cpp would take an adapter's cached prompt for the base model's.
        asked["cache_prompt"] = False
    sizes = []
    for longer in (None, *instructions):
        messages = [
            {"role": role, "content": _LONG if place == longer else _SHORT}
            for place, role in enumerate(roles)
        ]
        content = msgspec.json.encode(asked | {"messages": messages})
        with await backend.pool.request(b"POST", backend.base + CHAT.path, content) as response:
            answer = await response.read_up_to(2**20)
        if response.status in ABOUT_THE_REQUEST and system_messages.is_about_roles(answer):
            return False
        if response.status >= 300 and (backend.is_replica or response.status not in (400, 422)):
            return None
        if (usage := usage_within(answer)) is None or not usage.prompt:
            return not backend.is_replica
        sizes.append(usage.prompt)
    return min(sizes[1:]) > sizes[0]
