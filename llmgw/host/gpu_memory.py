"""Whose a GPU's memory is. It needs only the standard library, so that `make test-gpu-node` can run it."""

import os
from collections.abc import Collection
from pathlib import Path

from llmgw.host.nvidia_xml import Card
from llmgw.util.readable import format_size

SLACK = 2**30
"""What the driver holds for itself, which old ones count as used."""


def _group_of(pid: int) -> int:
    try:
        # Pid 0, which stands for an unknown one, would mean this process.
        return os.getpgid(pid) if pid else 0
    except OSError:
        return pid


def ours_and_foreign(card: Card, engines: Collection[int]) -> tuple[int, int | None]:
    """The memory that the process groups `engines` hold, and that which others do."""
    mine = {pid for pid, _ in card.processes if _group_of(pid) in engines}
    ours = [size for pid, size in card.processes if pid in mine]
    others = sum(size or 0 for pid, size in card.processes if pid not in mine)
    held = sum(size or 0 for size in ours)
    if card.used_memory is None or None in ours:
        return held, others or None
    # From the total, because the list leaves out the processes of other pid namespaces.
    return held, max(others, card.used_memory - held)


def _exists(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


def unexplained(card: Card, foreign: int, shares: int) -> str | None:
    """How much is in use by no running process. Others held `foreign` before, and other engines may hold `shares`."""
    running = [size or 0 for pid, size in card.processes if _exists(pid)]
    ended = [size or 0 for pid, size in card.processes if not _exists(pid)]
    # In a container the listed pids are not this machine's, so what others may hold is allowed for by its size.
    allowed = max(sum(running), foreign) if running else foreign + shares
    if ended and (running or not allowed):
        return format_size(sum(ended)) if sum(ended) else "memory"
    excess = (card.used_memory or 0) - allowed
    return format_size(excess) if excess > SLACK else None
