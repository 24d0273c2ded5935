"""Which replicas a GPU's fault concerns, and the events that tell of it."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.proto.fleet import MustLeave
from llmgw.proto.gpu_faults import NEEDS, GpuFault
from llmgw.proto.reports import Gpu, Machine
from llmgw.proto.views import GpuView
from llmgw.store import events
from llmgw.store.operations import SYSTEM
from llmgw.store.replicas import Replica


class BadGpu(NamedTuple):
    """A GPU that has become unusable under a replica."""

    node: str
    gpu: int
    fault: GpuFault | None
    """None if only a setting is in the way, and from an agent of release 0.1.0."""

    @property
    def order(self) -> MustLeave:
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

    def harm(self, replica: Replica) -> bool:
        found = self.under(replica)
        return found is not None and found.fault is not None


def identity(gpu: Gpu | GpuView) -> str:
    """What a vendor asks for."""
    return ", ".join(filter(None, (gpu.name, gpu.serial and f"serial {gpu.serial}", gpu.uuid)))


def record_changes(db: Connection, node: str, before: Machine | None, after: Machine) -> None:
    earlier = {gpu.uuid: gpu for gpu in before.gpus} if before else {}
    for gpu in after.gpus:
        which, was = f"GPU {gpu.index} of {node}", earlier.get(gpu.uuid) or Gpu(index=gpu.index)
        if gpu.fault and gpu.fault != was.fault:
            what = f"{which} ({identity(gpu)}) {NEEDS[gpu.fault.remedy]}: {'; '.join(gpu.fault.evidence)}"
            events.record(db, SYSTEM, what, node=node)
        elif was.fault and not gpu.fault:
            events.record(db, SYSTEM, f"{which} no longer has a fault", node=node)
        if not gpu.fault and (new := [code for code in gpu.harmless_xids if code not in was.harmless_xids]):
            codes = ", ".join(map(str, new))
            what = (
                f"{which} stays in use after Xid {codes}, which is an application's fault or needs no repair"
            )
            events.record(db, SYSTEM, what, node=node)
