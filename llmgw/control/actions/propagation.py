"""Waiting until gateways have a change to keys, so that it holds when its command returns."""

import asyncio
import time
from typing import TypeVar

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation
from llmgw.proto.actions.action import Answer
from llmgw.store import gateways, routes
from llmgw.store.decisions import Change

T = TypeVar("T")

LONGEST_WAIT = 5.0
LATE = "A gateway has not confirmed the change yet; `llmgw ctl status` names one that is out of date."


async def write_for_gateways(call: Invocation, change: Change[Answer[T]]) -> Answer[T]:
    """Each worker of a gateway says in its reports, once a second, which table it has."""
    revision = 0

    def noted(db: Connection) -> Answer[T]:
        nonlocal revision
        before, answer = routes.revision(db), change(db)
        if (after := routes.revision(db)) != before:
            revision = after
        return answer

    answer = await call.write(noted)
    return answer if call.dry or not revision else await once_gateways_have(call, revision, answer)


async def once_gateways_have(call: Invocation, revision: int, answer: Answer[T]) -> Answer[T]:
    ends = time.monotonic() + LONGEST_WAIT
    while await call.cluster.store.read(gateways.any_behind, revision, time.time()):
        if time.monotonic() > ends:
            return answer.model_copy(update={"warnings": [*answer.warnings, LATE]})
        await asyncio.sleep(0.1)
    return answer
