"""Records the faults that nodes report of their GPUs."""

import time

from sqlalchemy import Connection

from llmgw.proto.gpu_faults import NEEDS
from llmgw.proto.reports import Gpu, Machine
from llmgw.proto.views import GpuView
from llmgw.store import events, fault_history
from llmgw.store.operations import SYSTEM


def identity(gpu: Gpu | GpuView) -> str:
    """What a vendor asks for."""
    return ", ".join(filter(None, (gpu.name, gpu.serial and f"serial {gpu.serial}", gpu.uuid)))


def record_changes(db: Connection, node: str, before: Machine | None, after: Machine) -> None:
    fault_history.follow(db, node, sick=any(gpu.fault for gpu in after.gpus), now=time.time())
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
