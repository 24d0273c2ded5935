"""The server's half of `AcceptGpus`."""

from llmgw.activities.control.operations import read_intent
from llmgw.activities.support import implements
from llmgw.control.cluster import Cluster
from llmgw.proto import gpu_calls as calls
from llmgw.proto.calls import Ref, Seen


class GpuFaults:
    """The activities of `AcceptGpus` that run on a server."""

    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store

    @implements(calls.READ_ACCEPTANCE)
    async def read_acceptance(self, ref: Ref) -> Seen:
        return await read_intent(self._store, ref, lambda _, generation: Seen(generation=generation))
