"""The node's half of staging weights."""

from llmgw.activities.support import implements, in_thread
from llmgw.agent.context import AgentContext
from llmgw.proto.staging import STAGE_WEIGHTS, Delivery


class Staging:
    """Fetches weights before a replica needs them."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context

    @implements(STAGE_WEIGHTS)
    async def stage_weights(self, delivery: Delivery) -> None:
        await in_thread(lambda tell: self._context.fetch_weights(delivery.model, delivery.weights, tell))
