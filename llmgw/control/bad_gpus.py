"""Which replicas run on a GPU that has become unusable."""

from collections.abc import Mapping
from typing import NamedTuple

from llmgw.proto.fleet import MustLeave
from llmgw.proto.gpu_faults import NEEDS, GpuFault
from llmgw.proto.reports import Machine
from llmgw.store.replicas import Replica


class BadGpu(NamedTuple):
    """A GPU that has become unusable under a replica."""

    node: str
    gpu: int
    fault: GpuFault | None
    """None if only a setting is in the way, and from an agent of release 0.1.0."""

    @property
    def must_leave(self) -> MustLeave:
        if self.fault is None:
            return MustLeave(f"GPU {self.gpu} of {self.node} is unusable")
        # It gets no request while another replica serves, and stopping it may make the room for its successor.
        return MustLeave(f"GPU {self.gpu} of {self.node} {NEEDS[self.fault.remedy]}", keeps="last")


class BadGpus:
    """Finds the unusable GPU under a replica, on whichever of its nodes."""

    def __init__(self, machines: Mapping[str, Machine]) -> None:
        self._bad = {
            (node, gpu.index): BadGpu(node, gpu.index, gpu.fault)
            for node, machine in machines.items()
            for gpu in machine.gpus
            if gpu.unusable
        }

    def under(self, replica: Replica) -> BadGpu | None:
        if not self._bad:
            return None
        places = ((shard.node, index) for shard in replica.shards for index in shard.gpus)
        found = [self._bad[place] for place in places if place in self._bad]
        return max(found, key=lambda each: each.fault is not None, default=None)

    def has_fault_under(self, replica: Replica) -> bool:
        found = self.under(replica)
        return found is not None and found.fault is not None
