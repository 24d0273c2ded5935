"""The server's activities of `MaintainNode`."""

from sqlalchemy import Connection

from llmgw.activities.control.operations import read_intent
from llmgw.activities.support import implements
from llmgw.control.cluster import Cluster
from llmgw.control.health import repairs
from llmgw.control.maintenance import turns
from llmgw.control.nodes import turn_status
from llmgw.proto import turns as calls
from llmgw.proto.calls import Ref
from llmgw.proto.turns import StepEnd, TurnStatus


class Turns:
    """Reads a node's turn, and records its steps."""

    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store
        self._config = cluster.config

    @implements(calls.READ_TURN)
    async def read_turn(self, ref: Ref) -> TurnStatus:
        return await read_intent(
            self._store, ref, lambda db, generation: turn_status.read(db, ref, generation)
        )

    @implements(calls.END_STEP)
    async def end_step(self, end: StepEnd) -> None:
        await self._store.write(self._end_step, end)

    def _end_step(self, db: Connection, end: StepEnd) -> None:
        if end.order.step == "drain":
            repairs.reconsider(db, self._config, end.node, end.order)
        turns.end_step(db, end)
