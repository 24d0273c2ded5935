"""Gives an engine its GPUs. It needs only the standard library, so that `make test-gpu-node` can run it."""

import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from llmgw.host.nvidia_xml import Card


def by_uuid(uuids: Iterable[str]) -> dict[str, str]:
    """The variables with which CUDA shows these GPUs and no others."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}


def by_index(cards: Iterable[Card]) -> dict[str, str]:
    """The same, for an engine that reads no UUID. By default CUDA counts in another order than nvidia-smi."""
    indexes = ",".join(str(card.gpu.index) for card in cards)
    return {"CUDA_VISIBLE_DEVICES": indexes, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def make_uvm_device() -> None:
    """CUDA makes this device on first use with a setuid helper, which a confined engine cannot run."""
    if not Path("/dev/nvidia-uvm").exists():
        with suppress(OSError, subprocess.TimeoutExpired):
            helper = ["nvidia-modprobe", "-u", "-c=0"]
            subprocess.run(helper, env={"PATH": os.defpath}, capture_output=True, timeout=60, check=False)
