"""The server's half of `node remove --uninstall`."""

from llmgw.activities.support import implements
from llmgw.control.cluster import Cluster
from llmgw.control.nodes import removal
from llmgw.proto import removal as calls
from llmgw.proto.calls import Outcome, Ref
from llmgw.proto.removal import Removal


class Removals:
    """The activities of `RemoveNode` that run on a server."""

    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store

    @implements(calls.TRACK_REMOVAL)
    async def track_removal(self, ref: Ref) -> Removal:
        return await self._store.write(removal.status, ref.subject)

    @implements(calls.LEAVE_SLURM)
    async def leave_slurm(self, ref: Ref) -> None:
        await self._store.write(removal.leave_slurm, ref.subject)

    @implements(calls.FORGET_NODE)
    async def forget_node(self, outcome: Outcome) -> bool:
        return await self._store.write(removal.forget, outcome)
