"""What a runner does about the GPUs before each start of its engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

import psutil

from llmgw.engines.launch import MOST_OF_WHAT_IS_FREE, fraction
from llmgw.host.nvidia import Fault, Smi
from llmgw.host.nvidia_xml import Card
from llmgw.proto.runner import GpuUse, RunnerSpec
from llmgw.runner import devices
from llmgw.util.errors import Refused
from llmgw.util.files import locked

SMI_TIMEOUT = 60.0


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


def with_current_gpus(spec: RunnerSpec) -> RunnerSpec:
    """Fills in what depends on the GPUs' present state. Blocks."""
    if (use := spec.gpus) is None:
        return spec
    if spec.confinement:
        devices.make_uvm_device()
    env = spec.env | devices.by_uuid(use.uuids)
    if not (use.by_index or use.share_of_free):
        return spec.model_copy(update={"env": env})
    reading = Smi(use.nvidia_smi).read(SMI_TIMEOUT)
    if isinstance(reading, Fault):
        raise Refused(str(reading))
    present = {card.gpu.uuid: card for card in reading.cards}
    if gone := [uuid for uuid in use.uuids if uuid not in present]:
        raise Refused(f"nvidia-smi no longer lists {gone[0]}")
    cards, command = [present[uuid] for uuid in use.uuids], list(spec.command)
    if use.by_index:
        env |= devices.by_index(cards)
    if use.share_of_free:
        flag, share = use.share_of_free
        command += [flag, fraction(share, min(map(_free, cards)), MOST_OF_WHAT_IS_FREE)]
    return spec.model_copy(update={"env": env, "command": command})


def _free(card: Card) -> int:
    if card.gpu.unified_memory or card.gpu.memory is None:
        return psutil.virtual_memory().available
    return card.gpu.memory - (card.used_memory or 0)
