"""The activities of `RestartReplicas` and `Rebalance`."""

from llmgw.activities.control.operations import read_intent
from llmgw.activities.support import implements
from llmgw.control.cluster import Cluster
from llmgw.control.maintenance import rebalance, restarts
from llmgw.proto import replacing as calls
from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import Status
from llmgw.proto.replacing import RebalanceStatus


class Replacing:
    """Reads how far restarts and a rebalancing have got, and chooses the latter's moves."""

    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store
        self._config = cluster.config

    @implements(calls.READ_RESTART)
    async def read_restart(self, ref: Ref) -> Status:
        return await read_intent(
            self._store, ref, lambda db, generation: restarts.status(db, ref, generation)
        )

    @implements(calls.READ_REBALANCE)
    async def read_rebalance(self, ref: Ref) -> RebalanceStatus:
        return await read_intent(
            self._store, ref, lambda db, generation: rebalance.status(db, self._config, generation)
        )

    @implements(calls.CHOOSE_MOVES)
    async def choose_moves(self, _: Ref) -> None:
        await self._store.write(await self._store.read(rebalance.prepare_moves, self._config))
