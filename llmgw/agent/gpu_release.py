"""Whether a stopped engine's GPU memory has come back. The driver frees it some time after the process ends."""

from collections.abc import Container

from llmgw.agent.ledger import LedgerState
from llmgw.host.gpu_memory import ours_and_foreign, unexplained
from llmgw.host.nvidia import Fault
from llmgw.host.nvidia_xml import Reading
from llmgw.proto.fleet import idle_memory
from llmgw.proto.reports import Gpu
from llmgw.util.readable import format_size


def out_of_use(gpus: list[Gpu]) -> set[str]:
    """The GPUs that get no engine before a repair. Their memory may never come back, so nothing waits for it."""
    needs_reboot = any(gpu.fault and gpu.fault.remedy == "reboot" for gpu in gpus)
    return {gpu.uuid for gpu in gpus if gpu.uuid and (gpu.fault or needs_reboot)}


def still_held(
    replica: str, state: LedgerState, reading: Reading | Fault, written_off: Container[str] = ()
) -> str | None:
    """What the release of `replica`'s GPUs waits for. Every process of its engine must have ended."""
    if isinstance(reading, Fault):
        return f"nvidia-smi must confirm that the GPUs' memory is free, but {reading}"
    entry = state.replicas[replica]
    for card in reading.cards:
        if (uuid := card.gpu.uuid) and uuid in entry.gpus and uuid not in written_off:
            others = [each for name, each in state.replicas.items() if name != replica and uuid in each.gpus]
            shares = sum(other.gpu_memory or 0 for other in others)
            if held := unexplained(card, entry.foreign_memory.get(uuid, 0), shares):
                return (
                    f"GPU {entry.gpus[uuid]} still has {held} in use by no running process; "
                    "if that lasts, reset the GPU or reboot"
                )
    return None


def in_use(reading: Reading, written_off: Container[str] = ()) -> list[str]:
    """What keeps the GPUs of a node that has no engine from being free."""
    found = []
    for card in reading.cards:
        if (card.gpu.uuid or "") in written_off and not card.processes:
            continue
        _, held = ours_and_foreign(card, engines=())
        if held and held > idle_memory(card.gpu.memory):
            pids = ", ".join(str(pid) for pid, _ in card.processes[:4] if pid)
            found.append(
                f"{format_size(held)} in use on GPU {card.gpu.index}" + (f" by pid {pids}" if pids else "")
            )
    return found
