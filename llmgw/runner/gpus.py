"""What a runner does about the GPUs before each start of its engine."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import psutil

from llmgw.engines.launch import fraction
from llmgw.host.files import locked
from llmgw.host.nvidia import Fault, Smi
from llmgw.host.nvidia_xml import Card
from llmgw.proto.errors import Refused
from llmgw.proto.runner import GpuUse, RunnerSpec

SMI_PATIENCE = 60.0
MOST_OF_WHAT_IS_FREE = 0.92


@asynccontextmanager
async def turn_to_load(use: GpuUse | None, on_wait: Callable[[], None]) -> AsyncIterator[None]:
    with ExitStack() as held:
        if use and use.turns:
            # In one order for all, so that two engines never wait for each other.
            for uuid in sorted(use.uuids):
                while True:
                    with suppress(BlockingIOError):
                        held.enter_context(locked(use.turns / uuid, wait=False))
                        break
                    on_wait()
                    await asyncio.sleep(0.1)
        yield


def as_of_now(spec: RunnerSpec) -> RunnerSpec:
    """Fills in what depends on the GPUs' present state. Blocks."""
    if (use := spec.gpus) is None:
        return spec
    if spec.confinement and not Path("/dev/nvidia-uvm").exists():
        # CUDA makes this device on first use with a setuid helper, which a confined engine cannot run.
        with suppress(OSError, subprocess.TimeoutExpired):
            helper = ["nvidia-modprobe", "-u", "-c=0"]
            subprocess.run(helper, env={"PATH": os.defpath}, capture_output=True, timeout=60, check=False)
    if not (use.by_index or use.share_of_free):
        return spec
    reading = Smi(use.nvidia_smi).read(SMI_PATIENCE)
    if isinstance(reading, Fault):
        raise Refused(str(reading))
    present = {card.gpu.uuid: card for card in reading.cards}
    if gone := [uuid for uuid in use.uuids if uuid not in present]:
        raise Refused(f"nvidia-smi no longer lists {gone[0]}")
    cards, env, command = [present[uuid] for uuid in use.uuids], dict(spec.env), list(spec.command)
    if use.by_index:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(str(card.gpu.index) for card in cards)
    if use.share_of_free:
        flag, share = use.share_of_free
        command += [flag, fraction(share, min(map(_free, cards)), MOST_OF_WHAT_IS_FREE)]
    return spec.model_copy(update={"env": env, "command": command})


def _free(card: Card) -> int:
    if card.gpu.unified_memory or card.gpu.memory is None:
        return psutil.virtual_memory().available
    return card.gpu.memory - (card.used_memory or 0)
