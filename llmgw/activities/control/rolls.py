"""The activities of `RollNodes`."""

from llmgw.activities.control.operations import read_intent
from llmgw.activities.support import implements
from llmgw.control.cluster import Cluster
from llmgw.control.rolls import progress
from llmgw.proto import rolls as calls
from llmgw.proto.calls import Outcome, Ref
from llmgw.proto.rolls import RollStatus


class Rolls:
    """Reads a roll, and begins and records its nodes' turns."""

    def __init__(self, cluster: Cluster) -> None:
        self._store, self._config = cluster.store, cluster.config

    @implements(calls.READ_ROLL)
    async def read_roll(self, ref: Ref) -> RollStatus:
        return await read_intent(
            self._store, ref, lambda db, generation: progress.status(db, self._config, generation)
        )

    @implements(calls.BEGIN_TURN)
    async def begin_turn(self, node: str) -> bool:
        return await self._store.write(progress.begin_turn, self._config, node)

    @implements(calls.COLLECT_TURNS)
    async def collect_turns(self, _: Ref) -> None:
        await self._store.write(progress.collect)

    @implements(calls.FINISH_ROLL)
    async def finish_roll(self, outcome: Outcome) -> bool:
        return await self._store.write(progress.finish, outcome)
