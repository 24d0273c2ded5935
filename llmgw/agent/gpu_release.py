"""Whether a stopped engine's GPU memory has come back. The driver frees it some time after the process ends."""

from llmgw.agent.ledger import LedgerState
from llmgw.host.gpu_memory import ours_and_foreign, unexplained
from llmgw.host.nvidia import Fault
from llmgw.host.nvidia_xml import Reading
from llmgw.proto.fleet import idle_memory
from llmgw.util.readable import format_size


def still_held(replica: str, state: LedgerState, reading: Reading | Fault) -> str | None:
    """What the release of `replica`'s GPUs waits for. Every process of its engine must have ended."""
    if isinstance(reading, Fault):
        return f"nvidia-smi must confirm that the GPUs' memory is free, but {reading}"
    entry = state.replicas[replica]
    for card in reading.cards:
        if (uuid := card.gpu.uuid) and uuid in entry.gpus:
            others = [each for name, each in state.replicas.items() if name != replica and uuid in each.gpus]
            shares = sum(other.gpu_memory or 0 for other in others)
            if held := unexplained(card, entry.foreign_memory.get(uuid, 0), shares):
                return (
                    f"GPU {entry.gpus[uuid]} still has {held} in use by no running process; "
                    "if that lasts, reset the GPU or reboot"
                )
    return None


def in_use(reading: Reading) -> list[str]:
    """What keeps the GPUs of a node that has no engine from being free."""
    found = []
    for card in reading.cards:
        _, held = ours_and_foreign(card, engines=())
        if held and held > idle_memory(card.gpu.memory):
            pids = ", ".join(str(pid) for pid, _ in card.processes[:4] if pid)
            found.append(
                f"{format_size(held)} in use on GPU {card.gpu.index}" + (f" by pid {pids}" if pids else "")
            )
    return found
