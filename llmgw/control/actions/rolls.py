"""Rolling a script or a reboot over nodes."""

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, implements, writes
from llmgw.control.rolls import requests
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.rolls import CANCEL_ROLL, ROLL_NODES
from llmgw.proto.rolls import ROLL, RollRequest, RollView
from llmgw.proto.views import Body


@implements(ROLL_NODES)
async def roll(call: Invocation, request: RollRequest) -> Answer[RollView]:
    if call.dry:
        return await call.cluster.store.read(requests.preview, call.config, call.author, request)
    return await call.decide(lambda db: requests.prepare(db, call.config, call.author, request))


@writes(CANCEL_ROLL)
def cancel_roll(db: Connection, call: Invocation, _: Body) -> Answer[RollView]:
    summary = "The roll ends after the nodes that it has begun to change."
    return Answer(result=requests.cancel(db, call.author), summary=summary, operations=[ROLL.id])
