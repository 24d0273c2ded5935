"""Trying the notifications."""

import asyncio
from functools import partial

from llmgw.clients.notify import Receiver, receivers
from llmgw.control.actions.invocation import Invocation, implements
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.notify import SEND_SAMPLE
from llmgw.proto.notify import Delivery, Notification
from llmgw.proto.views import Body
from llmgw.store import events
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.tasks import off_loop


@implements(SEND_SAMPLE)
async def send_sample(call: Invocation, _: Body) -> Answer[list[Delivery]]:
    if not call.config.notify:
        raise Refused("server.yaml has no `notify`; list Apprise URLs there, and restart the server")
    await call.cluster.store.write(events.record, call.author, "sent a sample notification")
    body = f"{call.author} ran `llmgw ctl notify test`. What needs attention, and its end, will arrive here."
    sample = Notification(level="info", title="llmgw: a sample", body=body)
    deliveries = await asyncio.gather(
        *(off_loop(partial(_deliver, each, sample)) for each in receivers(call.config.notify))
    )
    taken = [each.receiver for each in deliveries if each.error is None]
    return Answer(
        result=deliveries,
        summary=f"The sample was sent to {', '.join(taken) or 'no receiver'}.",
        refusals=[f"{each.receiver} failed: {each.error}" for each in deliveries if each.error],
    )


def _deliver(receiver: Receiver, sample: Notification) -> Delivery:
    try:
        receiver.send(sample)
    except LlmgwError as error:
        return Delivery(receiver=receiver.name, error=str(error))
    return Delivery(receiver=receiver.name, error=None)
