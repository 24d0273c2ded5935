"""Whether a stopped engine's GPU memory has come back. The driver frees it some time after the process ends."""

from llmgw.agent.ledger import Book
from llmgw.host.gpu_memory import unexplained
from llmgw.host.nvidia import Fault
from llmgw.host.nvidia_xml import Reading


def still_held(replica: str, book: Book, reading: Reading | Fault) -> str | None:
    """What the release of `replica`'s GPUs waits for. Every process of its engine must have ended."""
    if isinstance(reading, Fault):
        return f"nvidia-smi must confirm that the GPUs' memory is free, but {reading}"
    entry = book.replicas[replica]
    for card in reading.cards:
        if (uuid := card.gpu.uuid) and uuid in entry.gpus:
            others = [each for name, each in book.replicas.items() if name != replica and uuid in each.gpus]
            shares = sum(other.gpu_memory or 0 for other in others)
            if held := unexplained(card, entry.foreign_memory.get(uuid, 0), shares):
                return (
                    f"GPU {entry.gpus[uuid]} still has {held} in use by no running process; "
                    "if that lasts, reset the GPU or reboot"
                )
    return None
